"""Faults beneath Gymnasium's normalizers during ``learn``."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback

from sb3_safe import AutoResumeCallback, FaultWarning, SafePPO, SafeSubprocVecEnv
from sb3_safe.core.env_calls import call_in_envs
from sb3_safe.normalization.gymnasium_wrappers import get_gymnasium_layers, get_normalizer_states
from tests.guards.helpers import build_model_with_few_updates
from tests.helpers import INF, NAN, CallAt, Tracer, build_tiny_model, flatten_weights, get_sb3_class, is_finite
from tests.normalization.envs import CONTAINERS, add_normalizers, get_pooled_statistics, make_env

FAULTS = {20: {"obs": NAN}, 30: {"obs": 1e15}, 40: {"reward": NAN}, 50: {"reward": -1e12}, 55: {"reward": INF}}


def add_clipped_normalizers(env, wrappers=gym.wrappers):
    env = wrappers.TransformObservation(add_normalizers(env, wrappers), lambda values: values.clip(-10, 10), None)
    return wrappers.ClipReward(env, -10, 10)


def count_patches(env):
    names = ("step", "observation", "observations")
    return sum(hasattr(vars(layer).get(name), "__wrapped__") for layer in get_gymnasium_layers(env) for name in names)


@pytest.mark.parametrize("wrap", [add_normalizers, add_clipped_normalizers])
@pytest.mark.parametrize("container", CONTAINERS)
def test_each_fault_is_reported_once_and_stays_out_of_the_statistics(container, wrap):
    model = build_model_with_few_updates("PPO", make_env(container, {}, {"faults": FAULTS}, wrap=wrap))
    with pytest.warns(FaultWarning):
        model.learn(128)
    assert model.health.counts == {"observation": 2, "reward": 3} and is_finite(model)
    assert [fault.env for fault in model.health.recent] == [1] * 5
    assert "is 1e+15" in model.health.recent[1].description and "is -1e+12" in model.health.recent[3].description
    assert np.abs(get_pooled_statistics(model.env)).max() < 1000
    assert not any(call_in_envs(model.env, count_patches))
    model.env.close()


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("offset", [0, 1e12])
def test_valid_data_gives_the_weights_of_sb3(name, offset):
    def train(**arguments):
        env = gym.wrappers.TransformObservation(Tracer(), lambda observation: observation + offset, None)
        env = add_normalizers(gym.wrappers.TransformReward(env, lambda reward: reward + offset))
        return flatten_weights(
            build_tiny_model(name, env, learning_rate=1e-3, **arguments).learn(128 if name == "PPO" else 24)
        )

    assert th.equal(train(fast=False), train(cls=get_sb3_class(name)))


def test_reward_outlier_is_trained_on_with_a_bounded_value():
    model = build_model_with_few_updates("PPO", gym.wrappers.NormalizeReward(Tracer(faults={26: {"reward": -1e12}})))
    with pytest.warns(FaultWarning, match="NormalizeReward"):
        model.learn(32)
    np.testing.assert_allclose(model.rollout_buffer.rewards.min(), -(26**0.5), rtol=1e-3)


@pytest.mark.parametrize("container", ["dummy", "vector wrappers"])
def test_reward_outlier_counts_in_the_episode_return(container):
    model = build_model_with_few_updates("PPO", make_env(container, {"faults": {20: {"reward": -1e12}}}))
    with pytest.warns(FaultWarning, match="NormalizeReward"):
        model.learn(32)
    assert min(episode["r"] for episode in model.ep_info_buffer) == pytest.approx(-1e12)


@pytest.mark.parametrize("fault", [{"obs": NAN, "reward": -50.0}, {"reward": -INF}])
def test_terminal_penalty_is_kept(fault):
    model = build_tiny_model(
        "SAC", add_normalizers(Tracer(faults={15: {**fault, "terminated": True}})), learning_starts=19
    )
    with pytest.warns(FaultWarning):
        model.learn(20)
    assert -INF < model.replay_buffer.rewards.min() < -1 and np.isfinite(get_pooled_statistics(model.env)).all()


@pytest.mark.parametrize("kind", ["obs", "reward"])
def test_outlier_during_warm_up_is_removed_later(kind):
    model = build_model_with_few_updates("PPO", add_normalizers(Tracer(faults={3: {kind: 1e15}})))
    with pytest.warns(FaultWarning, match="in the first steps"):
        model.learn(128)
    assert np.abs(get_pooled_statistics(model.env)).max() < 1000


def test_invalid_reset_is_repeated():
    model = build_model_with_few_updates("PPO", add_normalizers(Tracer(bad_resets={1, 3})))
    with pytest.warns(FaultWarning, match="on reset"):
        model.learn(48)
    assert model.health.total == 2 and np.isfinite(get_pooled_statistics(model.env)).all()


def test_recurring_outliers_enter_the_statistics_across_calls_of_learn():
    env = gym.wrappers.NormalizeObservation(Tracer(faults={step: {"obs": 1e12} for step in range(20, 96, 16)}))
    model = build_model_with_few_updates("PPO", env)
    with pytest.warns(FaultWarning):
        for _ in range(6):
            model.learn(16, reset_num_timesteps=False)
    assert model.health.total == 2 and env.obs_rms.var[3] > 1e20


def test_outliers_beneath_a_vector_normalizer_are_counted_per_env():
    env = make_env("vector wrappers", *({"faults": {step: {"obs": 1e12}}} for step in (20, 22, 28)))
    with pytest.warns(FaultWarning):
        model = build_model_with_few_updates("PPO", env).learn(96)
    assert model.health.total == 3 and np.abs(get_pooled_statistics(model.env)).max() < 1000


@pytest.mark.parametrize(
    ("bound", "ignored"), [(1e13, ()), (INF, ("spike",)), (INF, ("observation",))], ids=["bounds", "spike", "kind"]
)
def test_declared_or_ignored_outlier_enters_the_statistics(bound, ignored):
    space = spaces.Box(-bound, bound, (4,), np.float64)
    env = gym.wrappers.NormalizeObservation(Tracer(faults={20: {"obs": 1e12}}, observation_space=space))
    build_model_with_few_updates("PPO", env, ignore_faults=ignored).learn(32)
    assert env.obs_rms.var[3] > 1e20


def test_restarted_worker_gets_its_statistics_and_its_guard(tmp_path):
    def make_failing_env():
        is_restarted = (tmp_path / "started").exists()
        (tmp_path / "started").touch()
        return add_normalizers(
            Tracer(faults={5: {"obs": NAN}} if is_restarted else lambda step: {} if step < 70 else 1 / 0)
        )

    model = build_model_with_few_updates("PPO", SafeSubprocVecEnv([make_failing_env], "fork")).learn(64)
    with pytest.warns(FaultWarning):
        model.learn(32)
    statistics = get_pooled_statistics(model.env)
    assert model.health.counts == {"worker": 1, "observation": 1} and np.isfinite(statistics).all()
    assert statistics[8] > 90
    model.env.close()


def test_model_is_saved_after_its_workers_have_died():
    def kill_workers(model):
        for process in model.env.processes:
            process.kill()
            process.join()

    model = build_model_with_few_updates("PPO", make_env("subproc")).learn(64)
    with pytest.raises((EOFError, ConnectionError)):
        model.learn(64, CallAt(3, kill_workers))
    model.save("model")
    assert SafePPO.load("model").normalized(Tracer()).obs_rms.count > 32


@pytest.mark.parametrize("wrap", [lambda env: env, add_normalizers])
def test_evaluation_uses_the_current_statistics(wrap):
    model = build_model_with_few_updates("PPO", make_env("dummy"))
    evaluation = EvalCallback(model.normalized(wrap(Tracer())), eval_freq=20, best_model_save_path=".", verbose=0)
    model.learn(64, evaluation)
    expected = get_pooled_statistics(SafePPO.load("best_model").normalized(Tracer()))
    assert expected[8] > 20
    np.testing.assert_allclose(get_pooled_statistics(evaluation.eval_env)[:9], expected)


@pytest.mark.parametrize("container", ["dummy", "subproc", "vector wrappers"])
def test_resuming_restores_the_statistics(container):
    counts = []
    for total_timesteps in (96, 128):
        model = build_model_with_few_updates("PPO", make_env(container)).learn(
            total_timesteps, AutoResumeCallback("run", 32)
        )
        counts.append(np.sum([state["count"] for states in get_normalizer_states(model.env) for state in states]))
        model.env.close()
    assert counts[1] > counts[0] + 48
