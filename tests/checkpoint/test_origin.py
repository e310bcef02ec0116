"""Mistakes in continuing from a saved model. Any warning that a test does not expect fails it."""

import os

import pytest
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.save_util import save_to_zip_file

import sb3_safe
from sb3_safe import AutoResumeCallback, SafePPO, SafeSAC
from tests.helpers import ALL, GOALS, OFF_POLICY, build_tiny_model, create_tracer_envs, flatten_weights, get_sb3_class

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class LoadOverride(SafePPO):
    @classmethod
    def load(cls, path, **kwargs):
        return super().load(path, **kwargs)


@pytest.mark.parametrize(("name", "cls"), [*((name, None) for name in ALL), ("PPO", LoadOverride)])
def test_load_on_an_instance_warns_only_if_its_result_is_discarded(name, cls):
    saved, model = build_tiny_model(name, cls=cls, seed=1), build_tiny_model(name, cls=cls)
    saved.save("model")
    with pytest.warns(UserWarning, match="returns a new model.*set_parameters") as caught:
        model.load("model", device="cpu")
    assert [warning.filename for warning in caught if warning.category is UserWarning] == [__file__]
    type(model).load("model")
    model = model.load("model")
    assert th.equal(flatten_weights(model), flatten_weights(saved))


def test_load_on_an_instance_warns_in_the_interactive_interpreter():
    model = build_tiny_model("PPO")
    model.save("model")
    with pytest.warns(UserWarning, match="returns a new model"):
        exec(compile("model.load('model')", "<stdin>", "single"), {"model": model})


@pytest.mark.parametrize("name", OFF_POLICY)
def test_continuing_with_an_empty_replay_buffer_warns_once(name):
    saved = build_tiny_model(name).learn(16)
    saved.save("model")
    saved.save_replay_buffer("buffer")
    model = type(saved).load("model", create_tracer_envs(name))
    with pytest.warns(UserWarning, match="empty replay buffer.*load_replay_buffer") as caught:
        model.learn(4, reset_num_timesteps=False).learn(4, reset_num_timesteps=False)
    assert sum(warning.category is UserWarning for warning in caught) == 1

    model = type(saved).load("model", create_tracer_envs(name))
    model.load_replay_buffer("buffer")
    model.learn(4, reset_num_timesteps=False)


def test_empty_her_buffer_is_reported_before_sampling_fails():
    build_tiny_model(
        "SAC",
        env := create_tracer_envs("SAC", observation_space=GOALS),
        replay_buffer_class=HerReplayBuffer,
        learning_starts=24,
    ).learn(32).save("model")
    with pytest.raises(UserWarning, match="empty replay buffer"):
        SafeSAC.load("model", env).learn(4, reset_num_timesteps=False)


def test_warmup_that_refills_the_buffer_gives_no_warning():
    build_tiny_model("SAC").learn(16).save("model")
    SafeSAC.load("model", create_tracer_envs("SAC")).learn(16)
    SafeSAC.load("model", create_tracer_envs("SAC"), learning_starts=24).learn(16, reset_num_timesteps=False)


def test_resume_that_refills_the_buffer_gives_no_warning():
    build_tiny_model("SAC").learn(16).save("model")
    first = SafeSAC.load("model", create_tracer_envs("SAC"))
    with pytest.warns(UserWarning, match="empty replay buffer"):
        first.learn(8, AutoResumeCallback("run", 4), reset_num_timesteps=False)
    second = SafeSAC.load("model", create_tracer_envs("SAC")).learn(
        16, AutoResumeCallback("run", 4), reset_num_timesteps=False
    )
    assert second.num_timesteps == 32 and second.replay_buffer.size() == 8


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (SafePPO, {"learning_rte": 1e-5}, "'learning_rte', which is not a parameter.*Did you mean 'learning_rate'"),
        (SafePPO, {"lr": 1e-5}, r"'lr', which is not a parameter of SafePPO.*training\.$"),
        (SafePPO, {"custom_object": {}}, "Did you mean 'custom_objects'"),
        (SafePPO, {"custom_objects": {"clip_rang": 0.1}}, "'clip_rang' in custom_objects.*Did you mean 'clip_range'"),
        (LoadOverride, {"gama": 0.5}, "Did you mean 'gamma'"),
    ],
)
def test_unknown_argument_of_load_is_reported(cls, arguments, message):
    build_tiny_model("PPO").save("model")
    with pytest.warns(UserWarning, match=message):
        cls.load("model", **arguments)


@pytest.mark.parametrize("name", ALL)
def test_known_arguments_of_load_give_no_warning(name):
    model = build_tiny_model(name, cls=get_sb3_class(name))
    model.experiment_tag = "first"
    model.save("model", exclude=["gamma"])
    schedules = dict.fromkeys(
        ["learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule"], 0.1
    )
    arguments = {"seed": 1, "gamma": 0.5, "tensorboard_log": None, "on_fault": "raise", "experiment_tag": "second"}
    assert getattr(sb3_safe, name).load("model", custom_objects=schedules, **arguments).gamma == 0.5


def test_subclass_may_get_any_other_attribute_from_load():
    build_tiny_model("PPO").save("model")
    assert LoadOverride.load("model", curiosity_weight=2).curiosity_weight == 2


def test_zip_without_data_is_accepted_only_by_set_parameters():
    source, model = build_tiny_model("SAC", seed=1), build_tiny_model("SAC")
    save_to_zip_file("parameters", params=source.get_parameters())
    model.set_parameters("parameters")
    assert th.equal(flatten_weights(model), flatten_weights(source))
    with pytest.raises(ValueError, match=r"only parameters: use model\.set_parameters"):
        SafeSAC.load("parameters")
    os.truncate("parameters.zip", os.path.getsize("parameters.zip") - 100)
    with pytest.raises(ValueError, match="cut short"):
        model.set_parameters("parameters")
