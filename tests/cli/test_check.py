import base64
import io
import json
import os
import pickle
import platform
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

import sb3_safe
from sb3_safe import SafePPO
from sb3_safe.__main__ import main
from tests.helpers import (
    ALL,
    NAN,
    ROOT,
    build_tiny_model,
    create_pickle_replacer,
    create_tracer_envs,
    get_sb3_class,
    rewrite_zip,
    run_python,
)


def test_valid_model_passes_in_a_subprocess():
    build_tiny_model("SAC").learn(16).save("model")
    verdict, versions, normalization = run_python("-m", "sb3_safe", "check", "model.zip").splitlines()
    assert verdict == "model.zip: intact and finite" and normalization == "  Normalization: none."
    for message in (
        f"Python {platform.python_version()}",
        f"NumPy {np.__version__}",
        f"sb3_safe {sb3_safe.__version__}",
    ):
        assert message in versions


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (None, {}, "needed for observation. The zip holds the statistics"),
        (None, {"norm_obs": False}, "of rewards alone"),
        (get_sb3_class("PPO"), {}, "not recorded"),
    ],
)
def test_required_normalization_is_reported(cls, settings, message, capsys):
    build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO"), **settings), cls=cls).learn(32).save("model")
    assert main(["check", "model.zip"]) == 0 and f"Normalization: {message}" in capsys.readouterr().out


def can_load(cls, path):
    try:
        return bool(cls.load(path))
    except Exception:
        return False


@pytest.mark.parametrize("is_plain_sb3", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_file_without_a_required_entry_fails(name, is_plain_sb3):
    model = build_tiny_model(name, cls=get_sb3_class(name) if is_plain_sb3 else None)
    model.save(intact := io.BytesIO())
    for entry in [None, *zipfile.ZipFile(intact).namelist()]:
        Path("model.zip").write_bytes(intact.getvalue())
        rewrite_zip("model.zip", {entry: None} if entry else {})
        # Without this entry, SB3 loads the model with its entropy coefficient reset.
        is_valid = can_load(get_sb3_class(name), "model.zip") and not (
            entry == "pytorch_variables.pth" and hasattr(model, "log_ent_coef")
        )
        assert main(["check", "model.zip"]) == (not is_valid), entry


def remove_attribute(name):
    return lambda data: json.dumps({key: value for key, value in json.loads(data).items() if key != name})


def change_tensors(change):
    def rewrite(content):
        th.save(change(th.load(io.BytesIO(content))), file := io.BytesIO())
        return file.getvalue()

    return rewrite


@pytest.mark.parametrize("is_plain_sb3", [False, True])
@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        ("data", lambda data: data[:100], "settings cannot be read"),
        ("data", lambda data: "[]", "settings cannot be read"),
        ("data", remove_attribute("observation_space"), "observation_space is missing"),
        ("data", remove_attribute("n_envs"), "n_envs is missing"),
        ("data", create_pickle_replacer("action_space", pickle.dumps(range(3))[:-4]), "action_space is damaged"),
        (
            "data",
            create_pickle_replacer("policy_class", b"cno_such_package.policies\nPolicy\n."),
            "no_such_package.policies.Policy",
        ),
        ("data", create_pickle_replacer("policy_class", b"cemail.no_such_module\nPolicy\n."), "cannot be imported"),
        (
            "data",
            create_pickle_replacer("policy_class", pickle.dumps(SafePPO).replace(b"SafePPO", b"GonePPO")),
            "GonePPO",
        ),
        ("policy.pth", lambda content: b"", "policy.pth is damaged"),
        ("policy.pth", change_tensors(lambda state: [*state.values()]), "policy.pth is damaged"),
        ("policy.pth", change_tensors(lambda state: dict([*state.items()][:-1])), "does not fit"),
        ("policy.pth", change_tensors(lambda state: {**state, "log_std": th.zeros(5)}), "does not fit"),
        ("policy.optimizer.pth", change_tensors(lambda state: {}), "does not fit"),
    ],
)
def test_unloadable_file_fails_with_the_cause(entry, change, message, is_plain_sb3, capsys):
    build_tiny_model("PPO", cls=get_sb3_class("PPO") if is_plain_sb3 else None).learn(32).save("model")
    rewrite_zip("model.zip", {entry: change})
    with warnings.catch_warnings(record=True):
        assert not can_load(SafePPO, "model.zip")
    assert main(["check", "model.zip"]) == 1 and message in capsys.readouterr().out


def test_invalid_statistics_are_reported(capsys):
    model = build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO")), ignore_faults=["weights"])
    model.env.obs_rms.mean[1] = NAN
    model.save("model")
    assert main(["check", "model.zip"]) == 1 and "mean of observation[1] is nan" in capsys.readouterr().out


def test_bytecode_of_another_python_is_reported(capsys):
    python = "3.10" if sys.version_info.minor == 13 else "3.13"
    assert main(["check", str(ROOT / f"tests/data/other-pythons/python-{python}.zip")]) == 1
    output = capsys.readouterr().out
    assert f"Saved with Python {python}" in output and output.count("custom_objects") == 1 and "learning_rate" in output


def test_each_file_gets_a_verdict_and_invalid_tensors_are_reported(capsys):
    model = build_tiny_model("SAC", cls=get_sb3_class("SAC")).learn(16)
    for name in ("good", "cut"):
        model.save(name)
    os.truncate("cut.zip", Path("cut.zip").stat().st_size // 2)
    model.actor.mu.bias.data[0] = model.log_ent_coef.data[0] = NAN
    model.critic.optimizer.state[model.critic.qf0[0].bias]["exp_avg_sq"].fill_(th.inf)
    model.save("nan")
    assert main(["check", "nan.zip", "cut.zip", "missing.zip", "good.zip"]) == 1
    output = capsys.readouterr().out
    for message in (
        "policy.actor.mu.bias: 1 of 2 values",
        "log_ent_coef: 1 of 1",
        "critic.optimizer.state.1.exp_avg_sq: 8 of 8",
        "cut.zip is cut short",
        "missing.zip: BAD",
        "good.zip: intact and finite",
    ):
        assert message in output


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_only_tensors_are_unpickled(capsys):
    th.save({"weight": Marker()}, file := io.BytesIO())
    with zipfile.ZipFile("model.zip", "w") as archive:
        entry = {":serialized:": base64.b64encode(pickle.dumps(Marker())).decode()}
        archive.writestr("data", json.dumps({"policy_class": entry}))
        archive.writestr("policy.pth", file.getvalue())
    assert main(["check", "model.zip"]) == 1
    assert "other than tensors" in capsys.readouterr().out and not Path("unpickled").exists()
