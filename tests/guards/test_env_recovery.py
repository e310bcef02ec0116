"""Envs that cannot be reset one by one, and the user's own wrappers."""

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_safe import FaultWarning, NumericalError
from tests.guards.helpers import FAULTS, build_model_with_few_updates, ignore_warnings
from tests.helpers import (
    INF,
    NAN,
    ON_POLICY,
    ThirdPartyVecEnv,
    TransformWrapper,
    build_tiny_model,
    create_tracer_envs,
    get_messages,
    get_origins,
    is_finite,
    record_trained_samples,
)

FAULT_SCHEDULES = st.lists(st.dictionaries(st.integers(1, 32), FAULTS, max_size=5), min_size=2, max_size=3)


def get_valid_steps(fault_schedules):
    """An invalid observation drops its own step, and the next step unless the episode has ended."""
    return {
        (env, step)
        for env, schedule in enumerate(fault_schedules)
        for step in range(32)
        if step + 1 not in schedule and not ("obs" in schedule.get(step, {}) and step % 12)
    }


def create_corruption(*steps, value=NAN):
    """Return a transform that adds ``value`` to env 0's row at ``steps``."""

    def corrupt_row(array, step):
        array = array.copy()
        array[0] += value if step in steps else 0
        return array

    return corrupt_row


def clip_values(array, step):
    return np.clip(array, -10, 10)


@ignore_warnings
@settings(max_examples=10)
@given(st.sampled_from(ON_POLICY), FAULT_SCHEDULES, st.booleans())
def test_updates_receive_exactly_the_valid_steps_without_per_env_reset(name, fault_schedules, wrapped):
    env = create_tracer_envs(name, *({"faults": schedule} for schedule in fault_schedules), vec_env=ThirdPartyVecEnv)
    model = build_model_with_few_updates(name, TransformWrapper(env) if wrapped else env)
    batches = record_trained_samples(model)
    model.learn(32 * len(fault_schedules))
    assert {origin[:2] for batch in batches for origin in batch} == get_valid_steps(fault_schedules)
    assert model.health.total == sum(map(len, fault_schedules)) and is_finite(model)


@ignore_warnings
@settings(max_examples=20)
@given(FAULT_SCHEDULES, st.sampled_from([1, 3]))
def test_replay_buffer_holds_exactly_the_valid_steps_without_per_env_reset(fault_schedules, n_steps):
    env = create_tracer_envs("DQN", *({"faults": schedule} for schedule in fault_schedules), vec_env=ThirdPartyVecEnv)
    batch = (
        build_tiny_model("DQN", env, learning_starts=999, n_steps=n_steps)
        .learn(32 * len(fault_schedules))
        .replay_buffer.sample(3000)
    )
    valid_steps, pairs = (
        get_valid_steps(fault_schedules),
        set(zip(get_origins(batch.observations), get_origins(batch.next_observations), strict=True)),
    )
    assert {start[:2] for start, _ in pairs} == valid_steps and not batch.dones.any()
    for (env, step, episode), end in pairs:
        assert (end[0], end[2]) == (env, episode) and end[1] > step
        assert {(env, each) for each in range(step, end[1])} <= valid_steps


@pytest.mark.parametrize("schedule", [{"faults": {5: {"obs": NAN}}}, {"bad_resets": (1,)}, {"bad_resets": (2,)}])
def test_warning_reports_that_per_env_reset_is_unsupported(schedule):
    env = VecNormalize(create_tracer_envs("PPO", {}, schedule, vec_env=ThirdPartyVecEnv))
    with pytest.warns(FaultWarning, match="ThirdPartyVecEnv cannot reset one env alone") as caught:
        model = build_model_with_few_updates("PPO", env).learn(64)
    assert "was reset" not in get_messages(caught)[0] and model.health.total == 1 and env.obs_rms.var.max() < 10


def test_third_party_vec_env_with_one_env_is_reset():
    with pytest.warns(FaultWarning, match="env 0 was reset"):
        model = build_tiny_model(
            "SAC", create_tracer_envs("SAC", {"faults": {5: {"obs": NAN}}}, vec_env=ThirdPartyVecEnv)
        ).learn(32)
    assert model.replay_buffer.pos == 31


@ignore_warnings
@pytest.mark.parametrize("interval", [1, 2])
def test_failure_limit_applies_without_per_env_reset(interval):
    env = create_tracer_envs(
        "DQN", {}, {"faults": lambda step: {} if step % interval else {"obs": NAN}}, vec_env=ThirdPartyVecEnv
    )
    with pytest.raises(NumericalError, match="most recent"):
        (model := build_tiny_model("DQN", env, learning_starts=999)).learn(900)
    assert model.num_timesteps < 260


@ignore_warnings
def test_no_transition_spans_a_reset_that_ignores_indices():
    class FullResetVecEnv(ThirdPartyVecEnv):
        def env_method(self, name, **kwargs):
            return [self.inner.reset()]

    env = create_tracer_envs("DQN", {}, {"faults": {5: {"reward": NAN}}}, {}, vec_env=FullResetVecEnv)
    batch = build_tiny_model("DQN", env).learn(48).replay_buffer.sample(1000)
    assert np.array_equal(batch.observations[:, 2], batch.next_observations[:, 2])


def test_empty_mask_drops_one_step_without_per_env_reset():
    env = create_tracer_envs("MaskablePPO", {}, {"faults": {5: {"mask": False}}}, vec_env=ThirdPartyVecEnv)
    tracer = env.inner.envs[1].unwrapped
    tracer.step = lambda action, step=tracer.step: (setattr(tracer, "legal", True), step(action))[1]
    batches = record_trained_samples(model := build_tiny_model("MaskablePPO", env))
    with pytest.warns(FaultWarning, match="action mask from env 1 allows nothing"):
        model.learn(32)
    assert len({origin for batch in batches for origin in batch}) == 31


@pytest.mark.parametrize(("name", "value"), [("PPO", INF), ("DQN", INF), ("A2C", 1e30), ("A2C", 1e12)])
@pytest.mark.parametrize("key", ["obs", "reward"])
def test_value_clipped_by_a_wrapper_is_not_a_fault(name, value, key):
    def make_env():
        env = create_tracer_envs(name, {"faults": {15: {key: value}, 24: {key: -value}}})
        return VecNormalize(
            TransformWrapper(TransformWrapper(VecFrameStack(env, 2)), clip_values, rewards=key == "reward")
        )

    env = make_env()
    model = build_tiny_model(name, env).learn(32, EvalCallback(make_env(), eval_freq=32, n_eval_episodes=2, verbose=0))
    assert model.health.total == 0 and env.get_attr("resets") == [3] and is_finite(model)


@pytest.mark.parametrize("key", ["obs", "reward"])
def test_nan_from_the_env_is_not_passed_to_wrappers(key):
    env = TransformWrapper(
        create_tracer_envs("PPO", {"faults": {5: {key: NAN}, 17: {key: NAN}}, "bad_resets": (1,)}), clip_values
    )
    with pytest.warns(FaultWarning):
        assert build_model_with_few_updates("PPO", env).learn(32).health.total == 3 and not env.saw_nan


def test_wrapper_above_vec_normalize_does_not_exempt_values_that_corrupt_its_statistics():
    env = TransformWrapper(VecNormalize(create_tracer_envs("PPO", {"faults": {5: {"obs": INF}}})), clip_values)
    with pytest.warns(FaultWarning, match="is inf"):
        build_model_with_few_updates("PPO", env).learn(32)
    assert env.obs_rms.var.max() < 10


@pytest.mark.parametrize(
    ("name", "rewards", "step"),
    [
        ("PPO", True, 15),
        ("DQN", True, 15),
        ("RecurrentPPO", False, 15),
        ("SAC", False, 15),
        ("A2C", False, 12),
        ("DQN", False, 0),
    ],
)
@pytest.mark.parametrize("beneath", [True, False], ids=["beneath VecNormalize", "above"])
def test_nan_from_a_wrapper_is_detected(name, rewards, step, beneath):
    env, change = create_tracer_envs(name), create_corruption(step)
    env = (
        VecNormalize(TransformWrapper(env, change, rewards))
        if beneath
        else TransformWrapper(VecNormalize(env), change, rewards)
    )
    with pytest.warns(FaultWarning, match="from env 0, as TransformWrapper passes it on, is nan"):
        model = build_model_with_few_updates(name, env).learn(64)
    assert model.health.total == 1 and is_finite(model) and env.obs_rms.var.max() < 10 and env.ret_rms.var < 1e3
    assert env.get_attr("resets") == [3, 3]


@ignore_warnings
def test_persistent_fault_in_a_wrapper_resets_the_env():
    env = create_tracer_envs("DQN", {}, length=999)
    env.envs[0].unwrapped.faults = lambda step: {"obs": INF} if step > 4 and env.get_attr("resets") == [1] else {}
    model = build_tiny_model("DQN", TransformWrapper(env)).learn(32)
    assert env.get_attr("resets") == [2] and model.health.total == 2
    assert [step for _, step, _ in get_origins(model.replay_buffer.observations[3:5, 0])] == [3, 7]


@ignore_warnings
def test_truncation_propagates_through_a_wrapper_that_merges_envs_and_drops_infos():
    class MergingWrapper(VecEnvWrapper):
        def __init__(self, venv):
            super().__init__(venv)
            self.num_envs = 1

        def reset(self):
            return self.venv.reset()[:1]

        def step_async(self, actions):
            self.venv.step_async(np.repeat(actions, 2, axis=0))

        def step_wait(self):
            observations, rewards, dones, _ = self.venv.step_wait()
            return observations[:1], rewards.sum(keepdims=True), dones[:1], [{}]

    env = MergingWrapper(create_tracer_envs("DQN", {}, {"faults": {5: {"reward": NAN}}}, length=99))
    buffer = build_tiny_model("DQN", env, n_steps=3).learn(16).replay_buffer
    assert buffer.pos == 15 and buffer.rewards[:15].min() > 1.5 and buffer.timeouts[3, 0]


def test_tensor_outputs_are_validated_after_conversion_to_numpy():
    class TensorVecEnv(ThirdPartyVecEnv):
        def reset(self):
            return th.tensor(super().reset(), requires_grad=True)

        def step_wait(self):
            *arrays, infos = super().step_wait()
            return *(th.tensor(array) for array in arrays), infos

    class ToNumpy(VecEnvWrapper):
        def reset(self):
            return self.venv.reset().detach().numpy()

        def step_wait(self):
            *tensors, infos = self.venv.step_wait()
            return *(tensor.numpy() for tensor in tensors), infos

    with pytest.warns(FaultWarning, match="as ToNumpy passes it on, is nan"):
        model = build_tiny_model(
            "A2C", ToNumpy(create_tracer_envs("A2C", {}, {"faults": {5: {"obs": NAN}}}, vec_env=TensorVecEnv))
        ).learn(32)
    assert model.health.total == 1 and is_finite(model)
