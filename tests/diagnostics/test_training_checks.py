import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.utils import FloatSchedule

from tests.diagnostics.helpers import assert_one_message, create_envs, record_learn
from tests.helpers import INF, OFF_POLICY, ON_POLICY, CallAt, build_tiny_model, flatten_weights, get_sb3_class


@pytest.mark.parametrize("name", OFF_POLICY)
def test_learning_starts_beyond_the_run_is_reported(name):
    model = build_tiny_model(name, learning_starts=16)
    assert_one_message(record_learn(model, 16), "learning_starts=16 .* total_timesteps=16")
    assert model._n_updates == 0


def test_learning_starts_gives_no_warning_in_a_loop_or_when_infinite():
    assert record_learn(build_tiny_model("DQN", learning_starts=100), 16, reset_num_timesteps=False) == []
    assert record_learn(build_tiny_model("DQN", learning_starts=INF), 16) == []


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_many_envs_with_one_gradient_step_are_reported(name):
    assert_one_message(
        record_learn(build_tiny_model(name, create_envs(name, env_count=16)), 16), "gradient_steps=1 with 16 envs"
    )
    assert record_learn(build_tiny_model(name, create_envs(name, env_count=16), gradient_steps=2), 16) == []


@pytest.mark.parametrize("name", ON_POLICY)
def test_rollout_far_longer_than_the_run_is_reported(name):
    assert_one_message(
        record_learn(build_tiny_model(name), 3), "n_steps=16 in 2 envs has 32 timesteps, but total_timesteps=3"
    )
    assert record_learn(build_tiny_model(name), 10) == []


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_frequency_that_never_fires_is_reported(name):
    messages = record_learn(build_tiny_model(name), 64, [CheckpointCallback(40, ".")])
    assert_one_message(messages, "never save: save_freq=40 .* only 32 .* save_freq=40 // 2")
    messages = record_learn(build_tiny_model(name), 64, EvalCallback(build_tiny_model(name).env, eval_freq=1000))
    assert_one_message(messages, "never evaluate: eval_freq=1,000 .* Lower eval_freq")


@pytest.mark.parametrize(
    ("create_callback", "arguments"),
    [
        (lambda: CheckpointCallback(32, "."), {}),
        (lambda: CheckpointCallback(1000, "."), {"reset_num_timesteps": False}),
        (lambda: EveryNTimesteps(16, CheckpointCallback(1, ".")), {}),
        (lambda: EvalCallback(build_tiny_model("PPO").env, eval_freq=0), {}),
    ],
    ids=["in the rounded-up rollout", "loop", "child", "disabled"],
)
def test_frequency_that_may_fire_gives_no_warning(create_callback, arguments):
    assert record_learn(build_tiny_model("PPO"), 40, create_callback(), **arguments) == []


class ReturnsNoneLater(BaseCallback):
    def _on_step(self):
        return True if self.n_calls < 3 else None


def log_step(*_):
    pass


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize(
    ("create_callback", "pattern"),
    [
        (lambda: [ReturnsNoneLater(), CallAt(0, None)], "ReturnsNoneLater._on_step returned None.* timestep 6 of 64"),
        (lambda: EveryNTimesteps(4, ReturnsNoneLater()), "ReturnsNoneLater._on_step .* timestep 12 of 64"),
        (lambda: log_step, "callback log_step returned None"),
    ],
    ids=["list", "child", "function"],
)
def test_callback_that_returns_none_is_reported(name, create_callback, pattern):
    assert_one_message(record_learn(build_tiny_model(name), 64, create_callback()), pattern)


def test_callback_that_returns_false_gives_no_warning_and_is_unpatched():
    callback = CallAt(0, None)
    assert record_learn(build_tiny_model("PPO"), 64, callback) == []
    assert "_on_step" not in vars(callback) and record_learn(build_tiny_model("PPO"), 64, lambda *_: False) == []


@pytest.mark.parametrize(("name", "gamma"), [("PPO", 9.9), ("DQN", 99), ("SAC", -0.1)])
def test_gamma_outside_the_unit_interval_is_rejected_by_learn_but_loads(name, gamma):
    model = build_tiny_model(name, gamma=gamma)
    model.save("model")
    assert type(model).load("model").gamma == gamma
    with pytest.raises(ValueError, match=f"gamma={gamma} is outside"):
        model.learn(32)


@pytest.mark.parametrize(
    ("name", "settings", "attribute", "value", "copy_name"),
    [
        ("PPO", {}, "learning_rate", 1e-5, "lr_schedule"),
        ("TD3", {}, "learning_rate", lambda _: 1e-5, "lr_schedule"),
        ("A2C", {}, "gamma", 0.9, "rollout_buffer.gamma"),
        ("RecurrentPPO", {}, "gae_lambda", 0.5, "rollout_buffer.gae_lambda"),
        ("DQN", {"n_steps": 3}, "gamma", 0.9, "replay_buffer.gamma"),
        ("SAC", {"ent_coef": 0.1}, "ent_coef", 0.2, "ent_coef_tensor"),
        ("TQC", {}, "ent_coef", 0.2, "log_ent_coef"),
        ("DQN", {}, "exploration_final_eps", 0.5, "exploration_schedule"),
    ],
)
def test_ignored_assignment_is_reported(name, settings, attribute, value, copy_name):
    pattern = f"model.{attribute} = .* SB3 reads model.{copy_name},"
    callback = CallAt(10, lambda model: setattr(model, attribute, value))
    assert_one_message(record_learn(build_tiny_model(name, **settings), 32, callback), pattern)


def test_assignment_before_the_first_call_is_reported():
    model = build_tiny_model("PPO")
    model.learning_rate = 1e-5
    assert_one_message(record_learn(model, 32), "model.learning_rate = 1e-05 has no effect")


@pytest.mark.parametrize(
    ("name", "settings", "values"),
    [
        ("PPO", {}, {"ent_coef": 0.1}),
        ("DQN", {}, {"gamma": 0.9}),
        ("PPO", {}, {"learning_rate": 3e-4}),
        ("PPO", {}, {"lr_schedule": FloatSchedule(1e-5)}),
        ("SAC", {}, {"learning_rate": 1e-5, "lr_schedule": FloatSchedule(1e-5)}),
        ("SAC", {"ent_coef": 0.1}, {"ent_coef": 0.2, "ent_coef_tensor": th.tensor(0.2)}),
    ],
)
def test_effective_assignment_gives_no_warning(name, settings, values):
    assert (
        record_learn(build_tiny_model(name, **settings), 32, CallAt(10, lambda model: vars(model).update(values))) == []
    )


def test_schedule_that_reads_the_attribute_gives_no_warning():
    model = build_tiny_model("PPO")
    model.lr_schedule = lambda _: model.learning_rate
    assert (
        record_learn(
            model, 96, CallAt("rollout_end", lambda _: setattr(model, "learning_rate", model.learning_rate / 2))
        )
        == []
    )


def test_checks_change_neither_the_weights_nor_the_env_calls():
    def train_model(cls):
        env = create_envs("PPO", lambda step, rng: [1e5 * rng.random()])
        model = build_tiny_model("PPO", env, cls=cls, **({} if cls else {"fast": False}))
        messages = record_learn(model, 64, CheckpointCallback(1000, "."))
        return flatten_weights(model), env.get_attr("total_step_count"), th.get_rng_state(), len(messages)

    actual, expected = train_model(None), train_model(get_sb3_class("PPO"))
    assert th.equal(actual[0], expected[0]) and actual[1] == expected[1] and th.equal(actual[2], expected[2])
    assert (actual[3], expected[3]) == (2, 0)


def test_infinite_total_timesteps_is_accepted():
    model = build_tiny_model("PPO")
    assert record_learn(model, INF, lambda *_: model.num_timesteps < 80) == [] and model.num_timesteps == 80
