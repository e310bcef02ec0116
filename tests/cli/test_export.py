import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_safe.__main__ import main
from sb3_safe.cli.export import _load_model
from tests.helpers import ALL, GOALS, IMAGE, ROOT, build_tiny_model, create_tracer_envs, get_sb3_class
from tests.processes import run_forked_python

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", ALL)
def test_algorithm_is_detected_from_the_zip(name):
    build_tiny_model(name, cls=get_sb3_class(name)).save("model")
    assert isinstance(_load_model(Path("model.zip")), get_sb3_class("TD3" if name == "DDPG" else name))


@pytest.mark.filterwarnings("error::UserWarning")
def test_zip_loads_without_its_env_or_another_pythons_schedule():
    build_tiny_model(
        "SAC", create_tracer_envs("SAC", observation_space=GOALS), replay_buffer_class=HerReplayBuffer
    ).save("her")
    python = "3.10" if sys.version_info.minor == 13 else "3.13"
    for path in (Path("her.zip"), ROOT / f"tests/data/other-pythons/python-{python}.zip"):
        model = _load_model(path)
        assert model.action_space.contains(model.predict(model.observation_space.sample())[0])


def test_image_layout_and_frame_stacking_are_read_from_the_zip(capsys):
    model = build_tiny_model("DQN", VecFrameStack(create_tracer_envs("DQN", observation_space=IMAGE), 2))
    model.save("model")
    assert main(["export", "model.zip", "policy.onnx"]) == 0
    output = capsys.readouterr()
    assert "input observation: uint8[batch, 36, 36, 2]\n  output action: int64[batch]" in output.out
    assert output.err.startswith("warning: The exported policy does not include VecFrameStack.")


def test_plain_sb3_zip_needs_the_file_of_its_vec_normalize(capsys):
    env = VecNormalize(create_tracer_envs("PPO"))
    model = build_tiny_model("PPO", env, cls=get_sb3_class("PPO")).learn(32)
    model.save("model")
    env.save("statistics.pkl")
    assert main(["export", "model.zip", "policy.onnx"]) == 2 and "--vec-normalize" in capsys.readouterr().err
    assert main(["export", "model.zip", "policy.onnx", "--vec-normalize", "model.zip"]) == 2
    assert "not a file of VecNormalize.save" in capsys.readouterr().err and not Path("policy.onnx").exists()
    assert main(["export", "model.zip", "policy.onnx", "--vec-normalize", "statistics.pkl"]) == 0
    raw = env.get_original_obs()
    [actions] = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": raw})
    np.testing.assert_allclose(actions, model.predict(env.normalize_obs(raw), deterministic=True)[0], atol=1e-6)


def test_example_scores_the_exported_policy_without_torch():
    output = run_forked_python(
        ROOT / "examples/export_onnx.py", "total_timesteps=64", "n_steps=64", "save_path=out/model"
    )
    assert "Score: " in output and "torch imported: False" in output
