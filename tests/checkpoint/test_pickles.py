"""Zips from another Python or NumPy. Any warning that a test does not expect fails it.

Those in ``data/other-pythons`` are a PPO under VecNormalize with ``learning_rate=lambda left: 1e-3 * (1 + left)``,
saved by Python 3.10 with NumPy 1.26 and SB3 2.8, and by Python 3.13 with NumPy 2.
"""

import platform
import re
import sys

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import SafePPO
from tests.helpers import (
    ALL,
    ROOT,
    Tracer,
    build_tiny_model,
    create_pickle_replacer,
    create_tracer_envs,
    flatten_weights,
    get_sb3_class,
    rewrite_zip,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OTHER_PYTHONS = [f"3.{minor}" for minor in (10, 13) if minor != sys.version_info.minor]
MISSING_MODULE_PICKLE = b"cnumpy._elsewhere\n_frombuffer\n."


def replace_version(library, number):
    return {"system_info.txt": lambda text: re.sub(rf"{library}: \S+", f"{library}: {number}", text.decode())}


@pytest.mark.parametrize("python", OTHER_PYTHONS)
def test_schedule_from_another_python_allows_predict_but_not_learn_or_save(python):
    path = ROOT / f"tests/data/other-pythons/python-{python}.zip"
    message = rf'Python {python}\..* Python {platform.python_version()}.*custom_objects={{"learning_rate": \.\.\.}}'
    with pytest.warns(UserWarning, match=message):
        model = SafePPO.load(path, VecNormalize(create_tracer_envs("PPO")))
    before = flatten_weights(model)
    assert model.predict(model.normalized(Tracer()).reset())[0].shape == (1, 2)
    with pytest.raises(TypeError, match=message):
        model.save("resaved")
    with pytest.raises(ValueError, match=message):
        model.learn(32)
    assert th.equal(flatten_weights(model), before)


@pytest.mark.parametrize("python", OTHER_PYTHONS)
@pytest.mark.parametrize("load_kwargs", [{"custom_objects": {"learning_rate": 0.25}}, {"learning_rate": 0.25}])
def test_passing_the_schedule_gives_a_trainable_model(python, load_kwargs):
    env = VecNormalize(create_tracer_envs("PPO"))
    model = SafePPO.load(ROOT / f"tests/data/other-pythons/python-{python}.zip", env, **load_kwargs)
    assert round(env.obs_rms.count) == 34 and model.action_space.contains(model.action_space.sample())
    model.learn(32).save("resaved")
    assert SafePPO.load("resaved").lr_schedule(1) == 0.25


@pytest.mark.parametrize("name", ALL)
def test_zip_without_code_loads_from_any_python(name):
    saved = build_tiny_model(name, learning_rate=LinearSchedule(1e-3, 1e-4, 1)).learn(32)
    saved.save("model")
    rewrite_zip("model.zip", replace_version("Python", "3.99.0"))
    model = type(saved).load("model", create_tracer_envs(name))
    assert th.equal(flatten_weights(model), flatten_weights(saved)) and model.lr_schedule(0.5) == saved.lr_schedule(0.5)
    assert model.ep_info_buffer == saved.ep_info_buffer


def test_another_patch_release_has_the_same_bytecode():
    build_tiny_model("PPO", learning_rate=lambda progress: progress / 4).save("model")
    rewrite_zip("model.zip", replace_version("Python", f"3.{sys.version_info.minor}.99"))
    assert SafePPO.load("model").lr_schedule(1) == 0.25


def test_class_from_another_python_requires_custom_objects():
    class DoublingExtractor(FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    saved = build_tiny_model(
        "PPO", cls=get_sb3_class("PPO"), policy_kwargs={"features_extractor_class": DoublingExtractor}
    )
    saved.save("model")
    rewrite_zip("model.zip", replace_version("Python", "3.99.0"))
    with pytest.raises(ValueError, match=r'3\.99\.0.*bytecode.*{"policy_kwargs": \.\.\.}'):
        SafePPO.load("model")
    model = SafePPO.load("model", device="cpu", custom_objects={"policy_kwargs": saved.policy_kwargs})
    assert th.equal(flatten_weights(model), flatten_weights(saved))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize("attribute", ["_last_obs", "_last_episode_starts", "ep_success_buffer", "lr_schedule"])
def test_attributes_that_sb3_recreates_may_be_unreadable(name, attribute):
    saved = build_tiny_model(name)
    saved.learn(32).save("model")
    rewrite_zip(
        "model.zip",
        {**replace_version("Numpy", "9.8.7"), "data": create_pickle_replacer(attribute, MISSING_MODULE_PICKLE)},
    )
    model = type(saved).load(
        "model", saved.env, force_reset=False, **({"learning_starts": 48} if name == "DQN" else {})
    )
    assert model.learn(32, reset_num_timesteps=False).num_timesteps == 64


def test_unreadable_attribute_is_reported_with_both_numpy_versions():
    saved = build_tiny_model("PPO")
    saved.save("model")
    rewrite_zip(
        "model.zip",
        {**replace_version("Numpy", "9.8.7"), "data": create_pickle_replacer("action_space", MISSING_MODULE_PICKLE)},
    )
    with pytest.raises(ValueError, match=rf"NumPy 9\.8\.7.*NumPy {np.__version__}.*action_space"):
        SafePPO.load("model")
    assert SafePPO.load("model", custom_objects={"action_space": saved.action_space}).predict(np.zeros(4))[0].size == 2


def test_attribute_that_sb3_skips_gives_only_a_warning():
    build_tiny_model("PPO").save("model")
    rewrite_zip(
        "model.zip",
        {**replace_version("Numpy", "9.8.7"), "data": create_pickle_replacer("note", b"cnumpy\nno_such_name\n.")},
    )
    with pytest.warns(UserWarning, match="Could not deserialize"), pytest.warns(UserWarning, match=r"9\.8\.7.*note"):
        assert not hasattr(SafePPO.load("model"), "note")
