import os
import threading
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import wrappers
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EveryNTimesteps, LogEveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_safe import AdaptiveKLCallback, GymnasiumVecEnv, SafePPO, SafeSubprocVecEnv, ZeroAdvantageMaskCallback
from tests.checkpoint.resume.helpers import (
    simulate_restart,
    train,
)
from tests.helpers import Tracer, build_tiny_model, create_tracer_envs, flatten_weights


@dataclass
class Physics:
    friction: float


class ConfigurableEnv(Tracer):
    def __init__(self, physics=None, reward=None, log_dir=None, map_name="a/b", render_mode=None, goal_dir=None):
        super().__init__()
        self.physics, self._reward, self.log_dir, self.map_name = physics, reward, log_dir, map_name
        self.render_mode, self.goal_dir = render_mode, goal_dir

    def __str__(self):
        return os.urandom(4).hex()


class Market(Tracer):
    def __init__(self, prices, fee_percent):
        super().__init__()
        self.closes, self.fee_fraction = prices["close"].to_numpy(), fee_percent / 100


def make_vector_env(*args, **kwargs):
    return GymnasiumVecEnv(gym.make_vec("CartPole-v1", 2, *args, **kwargs))


def compute_dense_reward(): ...
def compute_sparse_reward(): ...


def create_noise(sigma):
    return NormalActionNoise(np.zeros(2), np.full(2, sigma))


def create_optimizer_kwargs(**settings):
    return {"policy_kwargs": {"optimizer_kwargs": settings}}


# Maps a pattern in the message to a function that builds models that differ in that setting for n=1 and n=2.
MODEL_BUILDERS = {
    "learning_rate": lambda n: build_tiny_model("DQN", learning_rate=lambda progress: 1e-3 * progress**n),
    "clip_range_vf": lambda n: build_tiny_model("MaskablePPO", clip_range_vf=None if n == 1 else 0.1),
    "clip_range ": lambda n: build_tiny_model("RecurrentPPO", clip_range=0.1 * n),
    "train_freq": lambda n: build_tiny_model("TD3", train_freq=n),
    "action_noise": lambda n: build_tiny_model("DDPG", action_noise=create_noise(0.1 * n)),
    "exploration_fraction": lambda n: build_tiny_model("QRDQN", exploration_fraction=0.1 * n),
    "weight_decay": lambda n: build_tiny_model("SAC", **create_optimizer_kwargs(weight_decay=0.1 * n)),
    "log_std_init": lambda n: build_tiny_model("A2C", policy_kwargs={"log_std_init": -n}),
    "negative_slope": lambda n: build_tiny_model(
        "PPO", policy_kwargs={"activation_fn": lambda: th.nn.LeakyReLU(0.1 * n)}
    ),
    "n_envs": lambda n: build_tiny_model("PPO", create_tracer_envs("PPO", *[{}] * n)),
    "env was": lambda n: build_tiny_model("PPO", Tracer() if n == 1 else ConfigurableEnv()),
    "env arguments": lambda n: build_tiny_model("PPO", gym.make("CartPole-v1", sutton_barto_reward=n == 2)),
    "Tracer's length": lambda n: build_tiny_model("TRPO", create_tracer_envs("TRPO", {}, {"length": 5 * n})),
    "friction": lambda n: build_tiny_model("PPO", ConfigurableEnv(Physics(n))),
    "ETH/USD": lambda n: build_tiny_model("PPO", ConfigurableEnv(map_name="BTC/USD" if n == 1 else "ETH/USD")),
    "compute_dense_reward": lambda n: build_tiny_model(
        "PPO", ConfigurableEnv(reward=compute_dense_reward if n == 1 else compute_sparse_reward)
    ),
    "goal_dir": lambda n: build_tiny_model("PPO", ConfigurableEnv(goal_dir=n)),
    "data/1": lambda n: build_tiny_model("PPO", ConfigurableEnv(map_name=Path(f"data/{n}"))),
    "DataFrame": lambda n: build_tiny_model("PPO", ConfigurableEnv(pd.DataFrame({"close": [1.0] * 99 + [n]}))),
    "values with checksum": lambda n: build_tiny_model("PPO", ConfigurableEnv({"policy": th.full((20,), n)})),
    "SimpleNamespace": lambda n: build_tiny_model("PPO", ConfigurableEnv(SimpleNamespace(names={"a", str(n)}))),
    "<lambda> with checksum": lambda n: build_tiny_model("PPO", ConfigurableEnv(reward=lambda: n)),
    "Market's closes": lambda n: build_tiny_model("PPO", Market(pd.DataFrame({"close": [n]}), 0)),
    "Market's fee_fraction": lambda n: build_tiny_model("PPO", Market(pd.DataFrame({"close": [1]}), n)),
    "CartPoleEnv's sutton": lambda n: build_tiny_model("PPO", make_vector_env("sync", sutton_barto_reward=n == 2)),
    "CartPoleVectorEnv's max": lambda n: build_tiny_model("PPO", make_vector_env(max_episode_steps=n * 10)),
    "env wrappers": lambda n: build_tiny_model("PPO", Tracer() if n == 1 else ClipReward(Tracer(), 0, 1)),
    "max_episode_steps": lambda n: build_tiny_model("PPO", TimeLimit(Tracer(), 5 * n)),
    "norm_reward": lambda n: build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO"), norm_reward=n == 1)),
}


@pytest.mark.filterwarnings("ignore:The environment .* is out of date")
@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_changed_setting_is_refused_if_finished_and_reported_if_unfinished(name):
    build_model = MODEL_BUILDERS[name]
    train(build_model(1), 16)
    train(build_model(1), 16)
    with pytest.raises(ValueError, match=f"another run.*{name}"):
        train(build_model(2), 16)
    with pytest.warns(UserWarning, match=f"other settings.*{name}"):
        assert train(build_model(2), 48)._num_timesteps_at_start > 0


def test_another_activation_is_refused_by_an_unfinished_run_too():
    train(build_tiny_model("SAC"), kill_at=20)
    with pytest.raises(ValueError, match=r"layers was .*ReLU.* and is now .*ELU"):
        train(build_tiny_model("SAC", policy_kwargs={"activation_fn": th.nn.ELU}))


def test_changed_settings_take_effect():
    train(build_tiny_model("SAC", n_steps=2, **create_optimizer_kwargs(eps=1e-3)), kill_at=20)
    with pytest.warns(UserWarning, match="other settings"):
        model = train(
            build_tiny_model(
                "SAC", n_steps=4, gamma=0.5, learning_rate=lambda _: 1e-5, **create_optimizer_kwargs(eps=1e-2)
            ),
            48,
        )
    group, buffer = model.critic.optimizer.param_groups[0], model.replay_buffer
    assert (group["eps"], group["lr"], buffer.n_steps, buffer.gamma, buffer.pos) == (1e-2, 1e-5, 4, 0.5, 24)


def test_logging_and_rendering_arguments_are_ignored(capsys):
    train(build_tiny_model("PPO", ConfigurableEnv(log_dir="one")), 32)
    assert not capsys.readouterr().out
    wrapped_env = RecordEpisodeStatistics(ConfigurableEnv(log_dir="two", render_mode="ansi"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert train(build_tiny_model("PPO", wrapped_env, tensorboard_log="board"), 32).env.get_attr("steps") == [0]
    (line,) = capsys.readouterr().out.splitlines()
    assert "nothing is trained" in line and "timestep 32" in line


@pytest.mark.parametrize("vec_env", [SubprocVecEnv, SafeSubprocVecEnv])
def test_envs_are_described_in_their_workers(vec_env):
    def run_attempt(cls, friction):
        env = cls(
            [lambda: ConfigurableEnv(Physics(friction), reward=lambda: 0)] * 2, *["fork"] * (cls is not DummyVecEnv)
        )
        try:
            train(build_tiny_model("PPO", env), 32)
        finally:
            env.close()

    run_attempt(DummyVecEnv, 1)
    run_attempt(vec_env, 1)
    with pytest.raises(ValueError, match="friction"):
        run_attempt(vec_env, 2)


def test_explicit_default_argument_equals_the_omitted_one():
    train(build_tiny_model("PPO", make_vec_env("Pendulum-v1")), 16)
    assert train(build_tiny_model("PPO", make_vec_env("Pendulum-v1", env_kwargs={"g": 10.0})), 16).num_timesteps == 16


@pytest.mark.parametrize("kill_at", [0, 20])
@pytest.mark.parametrize("method", ["load", "set_parameters", "load_state_dict"])
def test_checkpoint_from_other_weights_is_refused(method, kill_at):
    def fine_tune(source, kill_at):
        simulate_restart()
        model = SafePPO.load(source, create_tracer_envs("PPO"), seed=0) if method == "load" else build_tiny_model("PPO")
        if method == "set_parameters":
            model.set_parameters(source)
        elif method == "load_state_dict":
            model.policy.load_state_dict(SafePPO.load(source).policy.state_dict())
        return train(model, 64, kill_at)

    for seed in (1, 2):
        build_tiny_model("PPO", seed=seed).learn(32).save(f"base{seed}")
    fine_tune("base1", kill_at)
    with pytest.raises(ValueError, match=r"another run.*other weights.*checkpoint-00000\d.model.zip"):
        fine_tune("base2", 0)
    assert fine_tune("base1", 0)._num_timesteps_at_start >= 32


@pytest.mark.parametrize("run_id", [None, "a"])
def test_checkpoint_never_replaces_a_model_that_is_ahead(run_id):
    train(build_tiny_model("PPO"), 32, run_id=run_id).learn(64, reset_num_timesteps=False).save("newer")
    simulate_restart()
    with pytest.raises(ValueError, match="the model has 9 updates and 96 timesteps"):
        train(SafePPO.load("newer", create_tracer_envs("PPO")), 256, run_id=run_id, reset_num_timesteps=False)


def test_initial_weights_may_differ_by_rounding():
    expected = flatten_weights(train(build_tiny_model("PPO"), 32))
    model = build_tiny_model("PPO")
    for parameter in model.policy.parameters():
        parameter.data *= 1 + 2e-7 * th.randn_like(parameter)
    assert th.equal(flatten_weights(train(model, 32)), expected)


def test_unseeded_run_continues_with_a_warning_and_needs_run_id_once_finished():
    train(build_tiny_model("PPO", seed=None), 64, 20)
    with pytest.warns(UserWarning, match="initial weights differ"):
        expected = train(build_tiny_model("PPO", seed=None), 64)
    assert expected._num_timesteps_at_start == 32
    with pytest.raises(ValueError, match="another run"):
        train(build_tiny_model("PPO", seed=None), 64, run_id="other")
    with pytest.raises(ValueError, match="no seed") as refusal:
        train(build_tiny_model("PPO", seed=None), 64)
    suggested_id = str(refusal.value).split("run_id='")[1].split("'")[0]
    assert th.equal(
        flatten_weights(train(build_tiny_model("PPO", seed=None), 64, run_id=suggested_id)), flatten_weights(expected)
    )


@pytest.mark.parametrize(("global_seed", "env_seed"), [(1, 0), (0, 1)])
def test_seeds_outside_the_model_identify_a_run(global_seed, env_seed):
    def train_seeds(global_seed, env_seed):
        set_random_seed(global_seed)
        return train(build_tiny_model("PPO", make_vec_env("CartPole-v1", seed=env_seed), seed=None), 16)

    assert th.equal(flatten_weights(train_seeds(0, 0)), flatten_weights(train_seeds(0, 0)))
    with pytest.raises(ValueError, match="another run"):
        train_seeds(global_seed, env_seed)


def test_run_id_overrides_seed_and_settings_but_not_the_network():
    expected = flatten_weights(train(build_tiny_model("PPO"), 32, run_id=7))
    with pytest.warns(UserWarning, match="gamma was"):
        assert th.equal(flatten_weights(train(build_tiny_model("PPO", seed=1, gamma=0.5), 32, run_id="7")), expected)
    with pytest.raises(ValueError, match="network was"):
        train(build_tiny_model("PPO", policy_kwargs={"net_arch": [9]}), 32, run_id=7)
    with pytest.raises(ValueError, match="run_id was '7' and is now '8'"):
        train(build_tiny_model("PPO"), 64, run_id=8)


def test_argument_that_cannot_be_compared_needs_run_id():
    train(build_tiny_model("PPO", ConfigurableEnv(threading.Lock())), 16, run_id="a")
    with pytest.raises(ValueError, match="physics is <not comparable: lock>"):
        train(build_tiny_model("PPO", ConfigurableEnv(threading.Lock())), 16)
    assert train(build_tiny_model("PPO", ConfigurableEnv(threading.Lock())), 16, run_id="a").env.get_attr("steps") == [
        0
    ]


def test_content_of_a_data_file_identifies_a_run():
    Path("prices.csv").write_text("1")
    train(build_tiny_model("PPO", ConfigurableEnv(map_name="prices.csv")), 16)
    Path("prices.csv").write_text("22")
    with pytest.raises(ValueError, match=r"the content of prices\.csv"):
        train(build_tiny_model("PPO", ConfigurableEnv(map_name="prices.csv")), 16)


def test_finished_run_is_refused_for_another_coefficient_of_a_callback_or_a_smaller_total():
    train(build_tiny_model("PPO"), 64, callbacks=[AdaptiveKLCallback(0.01)])
    with pytest.raises(ValueError, match=r"AdaptiveKLCallback 1's \w+ was 0.01"):
        train(build_tiny_model("PPO"), 64, callbacks=[AdaptiveKLCallback(0.02)])
    with pytest.raises(ValueError, match="total_timesteps was 64 and is now 32"):
        train(build_tiny_model("PPO"), 32, callbacks=[AdaptiveKLCallback(0.01)])


class ConfigurableCallback(BaseCallback):
    def __init__(self, option=None, save_path=None):
        super().__init__()
        self.option, self.save_path = option, save_path

    def _on_step(self):
        return True


@pytest.mark.parametrize(
    ("stored", "changed"),
    [(1, 2), (True, False), ("easy", "hard"), (None, 3), ([1, 2], [1, 3]), (Physics(1), Physics(2))],
    ids=str,
)
def test_finished_run_is_refused_for_another_callback_argument(stored, changed):
    train(build_tiny_model("PPO"), 16, callbacks=[ConfigurableCallback(stored, "first")])
    train(build_tiny_model("PPO"), 16, callbacks=[ConfigurableCallback(stored, "second")])
    with pytest.raises(ValueError, match="ConfigurableCallback 1's option was"):
        train(build_tiny_model("PPO"), 16, callbacks=[ConfigurableCallback(changed)])


class Schedule:
    def __init__(self, start):
        self.start = start

    def get_value(self, progress):
        return self.start * progress


def create_constant_network(weight):
    network = th.nn.Sequential(th.nn.Sequential(th.nn.Linear(1, 1, bias=False)))
    th.nn.init.constant_(network[0][0].weight, weight)
    return network


OPTION_BUILDERS = {
    "function": lambda n: (lambda progress: progress) if n == 1 else (lambda progress: 1 - progress),
    "closure": lambda n: lambda progress: n * progress,
    "default": lambda n: lambda progress, scale=n: scale * progress,
    "partial": lambda n: partial(np.multiply, n),
    "builtin": lambda n: min if n == 1 else max,
    "method": lambda n: Schedule(n).get_value,
    "object": Schedule,
    "namespace": lambda n: SimpleNamespace(stages=[Schedule(n)], path=Path("a")),
    "class": lambda n: th.optim.SGD if n == 1 else th.optim.Adam,
    "network": create_constant_network,
    "teacher": lambda n: build_tiny_model("PPO", seed=n),
    "env or None": lambda n: Monitor(Tracer()) if n == 1 else None,
}


@pytest.mark.parametrize("name", OPTION_BUILDERS)
def test_finished_run_is_refused_for_another_function_or_object_in_a_callback(name):
    def train_with(n):
        callback = ConfigurableCallback(OPTION_BUILDERS[name](n))
        return train(build_tiny_model("PPO"), 16, callbacks=[callback])

    train_with(1)
    assert train_with(1).env.get_attr("steps") == [0, 0]
    with pytest.raises(ValueError, match="ConfigurableCallback 1's option was"):
        train_with(2)


def test_sb3s_callbacks_identify_a_run_only_if_they_run_user_defined_code():
    def train_with(interval, limit, *others):
        callback = EveryNTimesteps(interval, ConvertCallback(lambda *_: limit > 0))
        return train(build_tiny_model("PPO"), 16, callbacks=[callback, *others])

    train_with(4, 1)
    assert train_with(4, 1, LogEveryNTimesteps(8)).env.get_attr("steps") == [0, 0]
    with pytest.raises(ValueError, match="EveryNTimesteps 1's n_steps was 4 and is now 8"):
        train_with(8, 1)
    with pytest.raises(ValueError, match="ConvertCallback 1's callback was"):
        train_with(4, 2)


def test_callback_may_refer_to_the_model_an_env_or_a_file():
    def run_attempt(total, kill_at=0):
        model, env = build_tiny_model("PPO", seed=None), Monitor(gym.make("CartPole-v1"))
        env.reset()
        with open("log.txt", "a") as file:
            options = (model, model.policy, model.predict, env, lambda: env, file, file.write, threading.Event())
            return train(model, total, kill_at, [*map(ConfigurableCallback, options)], run_id="a")

    run_attempt(64, kill_at=20)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert run_attempt(64)._num_timesteps_at_start == 32


@pytest.mark.parametrize("create_callback", [ConfigurableCallback, ZeroAdvantageMaskCallback])
@pytest.mark.parametrize("is_added", [True, False])
def test_added_or_removed_callback_is_refused_only_by_a_finished_run(create_callback, is_added):
    def train_with(has_callback, total, **kwargs):
        return train(build_tiny_model("PPO"), total, callbacks=[create_callback()] if has_callback else [], **kwargs)

    train_with(not is_added, 32, run_id="a")
    with pytest.raises(ValueError, match=f"the list of callbacks was.*{create_callback.__name__}"):
        train_with(is_added, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert train_with(is_added, 32, run_id="a").env.get_attr("steps") == [0, 0]
        assert train_with(is_added, 64)._num_timesteps_at_start == 32


def test_finished_run_is_refused_if_a_mask_is_no_longer_enforced():
    train(build_tiny_model("PPO"), 16, callbacks=[ZeroAdvantageMaskCallback(rtol=0.5)])
    with pytest.raises(ValueError, match="enforce was True and is now False"):
        train(build_tiny_model("PPO"), 16, callbacks=[ZeroAdvantageMaskCallback(rtol=0.5, enforce=False)])


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Hopper-v5"])
def test_finished_run_on_a_standard_env_is_recognized(env_id):
    pytest.importorskip("mujoco")

    def build_model():
        env = gym.make(env_id)
        if env_id == "Hopper-v5":
            env = wrappers.NormalizeObservation(wrappers.FlattenObservation(wrappers.RescaleAction(env, -1, 1)))
            env = wrappers.NormalizeReward(wrappers.FrameStackObservation(env, 2))
        return build_tiny_model("PPO", env)

    assert th.equal(flatten_weights(train(build_model(), 16)), flatten_weights(train(build_model(), 16)))


@pytest.mark.parametrize("change", ["set_random_seed", "env.seed", "statistics", "replay data"])
def test_state_that_is_set_after_the_constructor_identifies_a_run(change):
    def train_with(value):
        model = build_tiny_model("DQN", VecNormalize(create_tracer_envs("DQN"), training=False))
        if change == "set_random_seed":
            set_random_seed(value)
        elif change == "env.seed":
            model.env.seed(value)
        elif change == "statistics":
            model.env.obs_rms.mean += value
        else:
            model.replay_buffer.pos, model.replay_buffer.rewards[0] = 1, value
        return train(model, 4)

    train_with(1)
    assert train_with(1).env.get_attr("steps") == [0, 0]
    with pytest.raises(ValueError, match="another run"):
        train_with(2)
