"""Zips of SB3 0.8 and 1.6. Any warning that a test does not expect fails it.

Those in ``data/old-sb3`` were saved by the SB3 version in their names, on Python 3.7 with gym 0.17 or 0.23. The PPO had
a lambda as its learning rate, and the ``VecNormalize`` in the same directory.
"""

import pickle
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_safe import SafeDQN, SafePPO, SafeSAC
from sb3_safe.__main__ import main
from sb3_safe.cli.export import _add_statistics
from tests.helpers import ROOT, VECTOR, build_tiny_model, create_pickle_replacer, create_tracer_envs, rewrite_zip

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DIRECTORY = ROOT / "tests/data/old-sb3"


def predict_action(model):
    return model.predict(np.full(model.observation_space.shape, 0.5, np.float32), deterministic=True)[0]


def test_zip_with_tensors_entry_passes_check_and_continues_training():
    assert main(["check", str(DIRECTORY / "sac-0.8.0.zip")]) == 0
    model = SafeSAC.load(DIRECTORY / "sac-0.8.0.zip", gym.make("Pendulum-v1"))
    np.testing.assert_allclose(predict_action(model), [-0.24493515], rtol=1e-5)
    assert model.log_ent_coef.item() < 0
    model.learn(8).save("model")
    assert SafeSAC.load("model").action_space == spaces.Box(-2, 2, (1,))


def test_zip_with_the_random_generator_of_gym_loads():
    assert main(["check", str(DIRECTORY / "dqn-1.6.2.zip")]) == 0
    with pytest.warns(UserWarning, match="DQN model saved with SB3 < 2.4"):
        model = SafeDQN.load(DIRECTORY / "dqn-1.6.2.zip")
    assert model.action_space == spaces.Discrete(2) and predict_action(model) == 1


def test_check_and_load_report_the_same_bytecode_without_system_info(capsys):
    path = DIRECTORY / "ppo-0.8.0.zip"
    with pytest.warns(UserWarning, match='unrecorded versions.*{"learning_rate": ..., "clip_range": ...}') as caught:
        model = SafePPO.load(path)
    np.testing.assert_allclose(predict_action(model), [-0.0063386], rtol=1e-4)
    assert main(["check", str(path)]) == 1
    assert capsys.readouterr().out.splitlines()[1].strip() in str(caught.pop(UserWarning).message)


def test_vec_normalize_file_with_gym_spaces_is_read_for_export():
    model = SafePPO.load(DIRECTORY / "ppo-0.8.0.zip", custom_objects={"learning_rate": 1e-3, "clip_range": 0.2})
    _add_statistics(model, DIRECTORY / "vecnormalize-0.8.0.pkl")
    assert model.normalized(gym.make("Pendulum-v1")).obs_rms.count > 7


def pickle_gym_space(class_name, state_opcodes):
    return f"cgym.spaces.{class_name.lower()}\n{class_name}\n".encode() + b")\x81" + state_opcodes + b"b"


def get_opcodes(value):
    return pickle.dumps(value, protocol=3)[2:-1]


@pytest.mark.parametrize(
    ("class_name", "state", "expected"),
    [
        ("MultiDiscrete", {"nvec": np.array([2, 3])}, spaces.MultiDiscrete([2, 3])),
        ("MultiBinary", {"n": 3}, spaces.MultiBinary(3)),
    ],
)
def test_gym_action_spaces_are_converted(class_name, state, expected):
    build_tiny_model("PPO", create_tracer_envs("PPO", action_space=expected)).save("model")
    rewrite_zip(
        "model.zip",
        {"data": create_pickle_replacer("action_space", pickle_gym_space(class_name, get_opcodes(state)) + b".")},
    )
    assert main(["check", "model.zip"]) == 0 and SafePPO.load("model").action_space == expected


def test_gym_dict_keeps_the_order_of_its_keys():
    space = spaces.Dict(OrderedDict(velocity=VECTOR, position=VECTOR))
    build_tiny_model("PPO", create_tracer_envs("PPO", observation_space=space)).save("model")
    box = pickle_gym_space("Box", get_opcodes({"low": VECTOR.low, "high": VECTOR.high, "dtype": VECTOR.dtype}))
    state = b"(Vspaces\n(Vvelocity\n" + box + b"Vposition\n" + box + b"dd"
    rewrite_zip(
        "model.zip", {"data": create_pickle_replacer("observation_space", pickle_gym_space("Dict", state) + b".")}
    )
    assert list(SafePPO.load("model").observation_space.items()) == [("velocity", VECTOR), ("position", VECTOR)]


def test_unknown_gym_space_fails_check_and_load():
    build_tiny_model("PPO").save(Path("model.zip"))
    rewrite_zip("model.zip", {"data": create_pickle_replacer("action_space", pickle_gym_space("Custom", b"}") + b".")})
    assert main(["check", "model.zip"]) == 1
    with pytest.raises(ValueError, match=r"action_space \(No module named 'gym.*custom_objects"):
        SafePPO.load("model")
