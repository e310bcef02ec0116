"""Type checkers see SB3's arguments and ours."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import sb3_contrib
import stable_baselines3
import torch as th

import sb3_safe.api
from tests.helpers import ROOT

NAMES = [cls.__name__.removeprefix("Safe") for cls in sb3_safe.api.ALGORITHMS]


@pytest.mark.parametrize("name", NAMES)
def test_sb3s_name_gives_the_safe_class(name):
    original = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    assert getattr(sb3_safe, name) is getattr(sb3_safe, f"Safe{name}") and issubclass(getattr(sb3_safe, name), original)
    assert name in dir(sb3_safe) and len(NAMES) == 12


@pytest.mark.skipif(stable_baselines3.__version__.startswith("2.8."), reason="the stub follows the newest SB3")
def test_stub_matches_signatures():
    def parse_declarations(text):
        nodes = (node for node in ast.parse(text).body if not isinstance(node, (ast.Import, ast.ImportFrom)))
        return [re.sub(r"(\\n|\s)+", "", ast.dump(node)) for node in nodes]

    stubs = runpy.run_path(ROOT / "scripts/stubs.py")
    assert parse_declarations(stubs["STUB"].read_text("utf-8")) == parse_declarations(stubs["generate_stub"]()), (
        "Run scripts/stubs.py."
    )


SCRIPT = """
import numpy as np
import stable_baselines3
from sb3_safe import DDPG, DQN, PPO, SAC, TD3, AutoResumeCallback, MaskablePPO, SafePPO, __version__

model: stable_baselines3.PPO = PPO("MlpPolicy", "CartPole-v1", 3e-4, n_steps=64, kl_coef=0.1, fast=False)
loaded: SafePPO = SafePPO.load("model", device="cpu", on_fault="raise", n_steps=8).learn(8, AutoResumeCallback("a", 8))
faults: int = loaded.health.total + len(__version__)
subclass: TD3 = DDPG("MlpPolicy", "Pendulum-v1")
MaskablePPO.load("model").predict(np.zeros(4), action_masks=np.ones(2))
PPO("MlpPolicy", "CartPole-v1", n_step=64)  # wrong
SafePPO("MlpPolicy", "CartPole-v1", gamma="0.9")  # wrong
SAC("MlpPolicy", "Pendulum-v1", kl_coef="0.1")  # wrong
DQN("MlpPolicy", "CartPole-v1", kl_coef=0.1)  # wrong
PPO.load("model", fast="no")  # wrong
PPO.load("model", force_reset="no")  # wrong
loaded.predict(np.zeros(4), determinstic=True)  # wrong
loaded.predict(np.zeros(4), action_masks=np.ones(2))  # wrong
"""


@pytest.mark.skipif(th.__version__ >= "2.16", reason="mypy 2.5 does not finish checking this torch in 15 minutes")
def test_mypy_finds_each_wrong_argument_and_nothing_else():
    Path("script.py").write_text(SCRIPT)
    # In the root, this shares its configuration and its cache with the type check of the package.
    command = [sys.executable, "-m", "mypy", Path("script.py").resolve()]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300).stdout
    actual = {int(line) for line in re.findall(r"\bscript.py:(\d+): error", output)}
    assert actual == {number for number, line in enumerate(SCRIPT.splitlines(), 1) if "# wrong" in line}, output
