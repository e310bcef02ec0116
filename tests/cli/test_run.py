import json
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

import sb3_safe
from tests.helpers import ROOT, run_python
from tests.processes import run_forked_python, start_python

RUN = ["-m", "sb3_safe", "run"]


def get_python_result(*arguments, **settings):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, **settings)
    return result.returncode, result.stdout, result.stderr


INTROSPECTION_SCRIPT = """
import sys, __main__
print(sys.argv, sys.path, __name__, __main__.__file__, __spec__ and __spec__.name, sys.stdin.read(), sys.flags)
print(sys.stdout.write_through, sys.warnoptions, "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("code", "target"),
    [
        (INTROSPECTION_SCRIPT, ["job/main.py", "-m", "--help", "--", "two words", ""]),
        (INTROSPECTION_SCRIPT, ["-m", "job.main", "--version", "-h"]),
        ("raise SystemExit(7)", ["job/main.py"]),
        ("def f():\n    1 / 0\nf()", ["job/main.py"]),
        ("def f(:", ["job/main.py"]),
        ("", ["missing.py"]),
        ("", ["-m", "missing"]),
        pytest.param("import os; os.kill(os.getpid(), 15)", ["job/main.py"], marks=pytest.mark.posix),
        ("raise KeyboardInterrupt", ["job/main.py"]),
    ],
)
def test_script_environment_and_exit_match_plain_python(code, target):
    Path("job").mkdir()
    Path("job/main.py").write_text(code)
    assert get_python_result(*RUN, *target, input="typed") == get_python_result(*target, input="typed")


@pytest.mark.parametrize(
    "start", [["-u", "-W", "once", *RUN], ["-W", "once", "-um", *RUN[1:]], ["-Wonce", "-umsb3_safe", "run"]]
)
def test_interpreter_options_are_forwarded(start):
    Path("main.py").write_text(INTROSPECTION_SCRIPT)
    assert get_python_result(*start, "main.py", input="") == get_python_result("-u", "-W", "once", "main.py", input="")


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["-E", *RUN, "-c", "pass"], "E"),
        (["-uEm", *RUN[1:], "-c", "pass"], "E"),
        ([*RUN, "-S", "main.py"], "S"),
        ([*RUN, "-uIB", "-m", "main"], "I"),
        ([*RUN, "-BEc", "pass"], "E"),
        ([*RUN, "-W", "ignore", "-Xdev", "--check-hash-based-pycs", "never", "-E", "main.py"], "E"),
    ],
)
def test_options_that_disable_sitecustomize_are_rejected_in_any_position(arguments, flag):
    status, _, error = get_python_result(*arguments)
    assert status == 2 and f"option -{flag} would" in error


@pytest.mark.parametrize(
    "arguments",
    [
        ["main.py", "-E"],
        ["-um", "main", "-I"],
        ["-cimport main; 'EIS'", "-S"],
        ["-Wignore::ImportWarning", "-uX", "-S", "--", "main.py"],
    ],
)
def test_option_values_and_script_arguments_are_not_interpreter_flags(arguments):
    Path("main.py").write_text("import sys; print(any(type(each).__name__ == '_ImportHook' for each in sys.meta_path))")
    assert run_python(*RUN, *arguments) == "True\n"


def test_shadowed_sitecustomize_is_imported(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("NAME = 'shadowed'")
    monkeypatch.setenv("PYTHONPATH", "site")
    assert run_python(*RUN, "-c", "import sys; print(sys.modules['sitecustomize'].NAME)") == "shadowed\n"


@pytest.mark.parametrize(
    "first", ["from stable_baselines3.ppo.ppo import PPO", "import sb3_contrib.tqc.tqc", "import sb3_safe.core.health"]
)
def test_every_import_path_gives_the_safe_class(first):
    code = f"""{first}
import importlib, sb3_safe, stable_baselines3 as sb3
for cls in sb3_safe.api.ALGORITHMS:
    module = next(base for base in cls.__mro__ if base.__name__ == cls.__name__[4:]).__module__.split(".")
    for depth in (1, 2, 3):
        assert getattr(importlib.import_module(".".join(module[:depth])), cls.__name__[4:]) is cls
assert issubclass(sb3.DDPG, sb3.TD3) and sb3.__spec__.loader.get_source("stable_baselines3")
"""
    run_python(*RUN, "-c", code)


WORKER_SCRIPT = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "2" if "torch" not in sys.modules else "too late"
import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import SubprocVecEnv

class UserPPO(PPO):
    def __init__(self, env):
        PPO.__init__(self, "MlpPolicy", env, n_steps=32, batch_size=8, seed=0)

class Env(gym.Wrapper):
    def get_class_name(self):
        return sys.modules["stable_baselines3"].PPO.__name__

if __name__ == "__main__":
    env = SubprocVecEnv([lambda: Env(gym.make("CartPole-v1"))])
    model = UserPPO(env).learn(64)
    model.save("model")
    is_captured = model._sb3_safe.tools.engine.functions["the update"].launch_count > 0
    print(os.environ["OMP_NUM_THREADS"], env.env_method("get_class_name"), is_captured)
    env.close()
"""


def test_subclass_and_workers_get_the_safe_classes():
    Path("train.py").write_text(WORKER_SCRIPT)
    assert run_python(*RUN, "train.py") == "2 ['SafePPO'] True\n"
    assert b"sb3_safe" not in zipfile.ZipFile("model.zip").read("data")


def test_version_matches_the_changelog():
    assert run_python("-m", "sb3_safe", "--version") == f"sb3_safe {sb3_safe.__version__}\n"
    assert f"\n## {sb3_safe.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


ZOO = ["--algo", "ppo", "--env", "CartPole-v1", "-f", "logs", "--seed", "0"]
# What ``run -m`` does, for a process that has already imported SB3.
SWAP_AND_RUN = [
    "-c",
    "import runpy, sys; from sb3_safe.swap import swap_classes; swap_classes(); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')",
]


@pytest.mark.posix
def test_killed_zoo_job_resumes_and_its_model_loads():
    resume = "callback:{'sb3_safe.AutoResumeCallback': {'folder': 'checkpoints', 'save_freq': 512}}"
    train = ["rl_zoo3.train", *ZOO, "-n", "4096", "--eval-freq", "2048", "--eval-episodes", "1", "-params", resume]
    with start_python(*SWAP_AND_RUN, *train) as job:
        while job.poll() is None and not list(Path("checkpoints").glob("checkpoint-*")):
            time.sleep(0.01)
        job.kill()
    assert job.poll() == -signal.SIGKILL and "Resumed from" in run_python(*RUN, "-m", *train)
    data = json.loads(zipfile.ZipFile("logs/ppo/CartPole-v1_2/CartPole-v1.zip").read("data"))
    assert (data["num_timesteps"], data["_n_updates"]) == (4096, 4096 // 256 * 20)
    assert "Mean reward" in run_forked_python(*SWAP_AND_RUN, "rl_zoo3.enjoy", *ZOO, "--no-render", "-n", "600")


def test_zoo_hyperparameter_search_uses_the_safe_classes():
    options = [
        "-optimize",
        "--n-trials",
        "2",
        "-n",
        "64",
        "--n-evaluations",
        "1",
        "--eval-episodes",
        "1",
        "--no-optim-plots",
    ]
    # Plain A2C would refuse this argument.
    output = run_forked_python(
        *SWAP_AND_RUN, "rl_zoo3.train", *ZOO, "--algo", "a2c", *options, "-params", "on_fault:'raise'"
    )
    assert "Number of finished trials:  2" in output
