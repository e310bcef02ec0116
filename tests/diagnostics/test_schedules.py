import pytest
from stable_baselines3.common.utils import LinearSchedule

from sb3_safe import AdaptiveKLCallback
from tests.diagnostics.helpers import record_warnings
from tests.helpers import ALL, OFF_POLICY, build_tiny_model, get_sb3_class

DECAYING = LinearSchedule(1e-3, 0, 1)


def learn_repeatedly(model, call_count, timestep_count, reset=False, callback=None):
    with record_warnings() as messages:
        for _ in range(call_count):
            model.learn(timestep_count, callback, reset_num_timesteps=reset)
    return messages


def build_model(name, **settings):
    """Return a model that makes one update every 32 timesteps."""
    return build_tiny_model(name, **({"train_freq": 16} if name in OFF_POLICY else {}), fast=False, **settings)


@pytest.mark.parametrize("name", ALL)
def test_loop_in_which_every_update_has_the_rate_zero_is_reported(name):
    model = build_model(name, learning_rate=DECAYING)
    assert learn_repeatedly(model, 1, 32) == []
    (message,) = learn_repeatedly(model, 2, 32)
    assert message.startswith("learning_rate was 0 in every update of the last 2 calls of learn")


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"learning_rate": lambda progress_remaining: 1e-5 + progress_remaining * 1e-3}, "learning_rate was 1e-05"),
        ({"clip_range": lambda progress_remaining: 0.2 * progress_remaining}, "clip_range was 0"),
    ],
)
def test_other_schedules_that_stay_at_their_end_value_are_reported(settings, start):
    (message,) = learn_repeatedly(build_model("PPO", **settings), 2, 32, reset=True)
    assert message.startswith(start)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("name", ["A2C", "TD3"])
def test_schedule_that_ends_in_each_call_is_reported_at_the_third(name, reset):
    model = build_model(name, learning_rate=DECAYING)
    assert learn_repeatedly(model, 2, 64, reset) == []
    (message,) = learn_repeatedly(model, 2, 64, reset)
    assert message.startswith("learning_rate ran to 0 in each of 3 calls of learn, starting from 0.0005")


def test_short_calls_after_a_long_one_are_reported():
    model = build_model("PPO", learning_rate=DECAYING).learn(96)
    (message,) = learn_repeatedly(model, 2, 32)
    assert message.startswith("learning_rate was 0")


def test_exploration_that_starts_again_in_each_call_is_reported():
    (message,) = learn_repeatedly(build_model("DQN", exploration_fraction=0.9), 3, 64, reset=True)
    assert message.startswith("exploration_rate ran to 0.05")


@pytest.mark.parametrize("rate", [1e-3, 0.0, lambda _: 1e-3])
@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_loop_with_a_constant_rate_gives_no_warning(name, rate):
    assert learn_repeatedly(build_model(name, learning_rate=rate), 3, 32) == []


def test_rate_that_spans_the_loop_gives_no_warning():
    model = build_model("A2C", learning_rate=DECAYING)
    model.lr_schedule = lambda _: 1e-3 * max(1 - model.num_timesteps / 64, 0.1)
    assert learn_repeatedly(model, 5, 32) == []
    assert learn_repeatedly(build_model("PPO"), 4, 32, callback=AdaptiveKLCallback(0.01, "learning_rate")) == []


def test_schedule_is_called_as_often_as_in_sb3():
    actual, expected = [], []
    learn_repeatedly(
        build_tiny_model(
            "PPO",
            learning_rate=lambda progress_remaining: actual.append(progress_remaining) or progress_remaining / 1e3,
        ),
        3,
        32,
    )
    learn_repeatedly(
        build_tiny_model(
            "PPO",
            cls=get_sb3_class("PPO"),
            learning_rate=lambda progress_remaining: expected.append(progress_remaining) or progress_remaining / 1e3,
        ),
        3,
        32,
    )
    assert actual == expected
