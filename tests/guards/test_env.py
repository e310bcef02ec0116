import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from sb3_safe import FaultWarning, NumericalError
from sb3_safe.algorithms.runtime import get_runtime
from tests.guards.helpers import FAULTS, build_model_with_few_updates, create_forked_vec_env, ignore_warnings
from tests.helpers import (
    ACTION_SPACES,
    ALL,
    GOALS,
    IMAGE,
    INF,
    NAN,
    ON_POLICY,
    VECTOR,
    CallAt,
    Tracer,
    build_tiny_model,
    create_tracer_envs,
    is_finite,
    record_trained_samples,
)


@ignore_warnings
@given(
    st.sampled_from(ON_POLICY),
    st.lists(st.dictionaries(st.integers(1, 32), FAULTS, max_size=6), min_size=1, max_size=3),
)
def test_updates_receive_all_steps_except_faulty_ones(name, fault_schedules):
    model = build_model_with_few_updates(
        name, create_tracer_envs(name, *({"faults": schedule} for schedule in fault_schedules))
    )
    batches = record_trained_samples(model)
    model.learn(32 * len(fault_schedules))
    expected = {
        (env, step) for env, schedule in enumerate(fault_schedules) for step in range(32) if step + 1 not in schedule
    }
    assert {origin[:2] for batch in batches for origin in batch} == expected
    assert model.health.total == sum(map(len, fault_schedules)) and is_finite(model)
    assert all(0 < episode["r"] < 20 for episode in model.ep_info_buffer)


@ignore_warnings
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("n_steps", [16, 40])
def test_step_before_a_fault_is_bootstrapped_as_at_a_time_limit(fast, n_steps):
    def check_returns(model):
        buffer = model.rollout_buffer
        assert buffer.returns[4, 0] == pytest.approx(buffer.rewards[4, 0] + 0.99 * buffer.values[5, 0])
        assert buffer.episode_starts[6, 0] == 1

    model = build_tiny_model(
        "PPO", create_tracer_envs("PPO", {"faults": {6: {"reward": NAN}}}), n_steps=n_steps, fast=fast
    )
    assert model.learn(n_steps, CallAt("rollout_end", check_returns)).health.total == 1


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("vec_env", [DummyVecEnv, create_forked_vec_env], ids=["dummy", "subproc"])
def test_outer_wrappers_receive_valid_values_and_only_the_faulty_env_is_reset(name, vec_env):
    faults = {3: {"obs": 1e39}, 15: {"obs": NAN, "reward": NAN}, 20: {"obs": 1e12}, 22: {"reward": -1e30}}
    envs = [
        lambda: Monitor(Tracer(0, length=99)),
        lambda: Monitor(Tracer(1, faults, bad_resets=(1, 4, 5)), allow_early_resets=False),
    ]
    with pytest.warns(UserWarning, match="already wrapped"):
        env = VecNormalize(VecFrameStack(VecMonitor(vec_env(envs)), 2))
    with pytest.warns(FaultWarning):
        model = build_model_with_few_updates(name, env).learn(64)
    assert model.health.counts == {"observation": 6, "reward": 2}
    assert env.get_attr("resets") == [1, 8]
    assert env.obs_rms.var.max() < 10 and env.ret_rms.var < 1e3
    assert all(0 < episode["r"] < 20 for episode in model.ep_info_buffer)
    env.close()


@pytest.mark.parametrize(
    ("space", "label"),
    [
        (spaces.Dict(choice=spaces.Discrete(2), lidar=VECTOR), r'observation\["lidar"\]\[3\]'),
        (IMAGE, r"observation\[0, 0, 0\]"),
        (spaces.Dict(camera=spaces.Box(0, 255, (36, 36, 1))), r'observation\["camera"\]\[0, 0, 0\]'),
    ],
)
@pytest.mark.parametrize("step", [5, 12], ids=["step", "terminal"])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_index_in_a_dict_or_image_is_reported(space, label, step, name):
    env = create_tracer_envs(name, {"faults": {step: {"obs": NAN}}}, observation_space=space)
    with pytest.warns(FaultWarning, match=f"{label} from env 0 is nan"):
        assert is_finite(build_model_with_few_updates(name, env).learn(16))


def test_key_that_a_wrapper_discards_is_not_validated():
    env = create_tracer_envs(
        "PPO", {"faults": {5: {"obs": NAN}}}, observation_space=spaces.Dict(a=spaces.Discrete(2), b=VECTOR)
    )
    assert build_tiny_model("PPO", VecExtractDictObs(env, "a")).learn(16).health.total == 0


def test_termination_with_an_invalid_observation_keeps_its_penalty_and_counts_toward_no_limit():
    env = create_tracer_envs("SAC", {"faults": lambda step: {"obs": NAN, "reward": -50.0, "terminated": True}})
    with pytest.warns(FaultWarning, match="so it was kept"):
        batch = build_tiny_model("SAC", env, learning_starts=999).learn(300).replay_buffer.sample(50)
    assert (batch.rewards == -50).all() and batch.dones.all() and batch.next_observations.isfinite().all()


@pytest.mark.filterwarnings("ignore::sb3_safe.FaultWarning")
def test_recurring_faults_warn_about_the_missing_penalty():
    env = create_tracer_envs("PPO", {"faults": lambda step: {} if step % 3 else {"obs": NAN}})
    with pytest.warns(UserWarning, match="Faults recur.*terminate with a penalty"):
        build_tiny_model("PPO", env).learn(96)


@ignore_warnings
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"faults": lambda step: {"obs": NAN}}) for name in ALL),
        *((name, {"bad_resets": range(2, 999)}) for name in ("PPO", "RecurrentPPO", "DQN", "SAC")),
    ],
)
def test_persistent_env_fault_aborts_training_and_leaves_a_trainable_model(name, settings):
    env = create_tracer_envs(name, settings)
    model = build_model_with_few_updates(name, env)
    with pytest.raises(NumericalError, match=r"(?s)observation.*ignore_faults.*most recent"):
        model.learn(1000)
    model.save("model")
    env.envs[0].unwrapped.faults, env.envs[0].unwrapped.bad_resets = {}, ()
    assert is_finite(model.learn(32, reset_num_timesteps=False))


def test_ignored_observation_reaches_the_extractor_that_handles_it():
    model = build_tiny_model(
        "PPO", create_tracer_envs("PPO", {"faults": {5: {"obs": INF}}}), ignore_faults=("observation",)
    )
    model.policy.features_extractor.register_forward_hook(lambda _, __, output: output.clamp(-5, 5))
    assert np.isinf(model.learn(16).rollout_buffer.observations).any() and is_finite(model)


@pytest.mark.parametrize("vec_env", [DummyVecEnv, create_forked_vec_env], ids=["dummy", "subproc"])
@pytest.mark.parametrize("space", ["discrete", "multi-discrete", "multi-binary"])
def test_env_with_no_legal_action_is_reset_and_never_stepped(vec_env, space):
    env = create_tracer_envs(
        "MaskablePPO", {}, {"faults": {5: {"mask": False}}}, action_space=ACTION_SPACES[space], vec_env=vec_env
    )
    model = build_tiny_model("MaskablePPO", env)
    with pytest.warns(FaultWarning, match="action mask from env 1 allows nothing"):
        model.learn(32)
    assert np.argwhere(get_runtime(model).rollout.samples.left_out).tolist() == [[5, 1]]
    env.close()


def test_nan_action_from_noise_is_not_passed_to_the_env():
    class CorruptedNoise(NormalActionNoise):
        call_count = 0

        def __call__(self):
            self.call_count += 1
            return np.full(2, NAN if self.call_count == 20 else 0.0)

    model = build_tiny_model("TD3", create_tracer_envs("TD3", {}), action_noise=CorruptedNoise(np.zeros(2), np.ones(2)))
    with pytest.warns(FaultWarning, match=r"action\[0\] from env 0 is nan"):
        model.learn(32)
    assert np.isfinite(model.replay_buffer.actions).all() and model.replay_buffer.pos == 31


@pytest.mark.parametrize("space", ["box", "discrete"])
def test_nan_action_from_the_policy_is_not_passed_to_the_env(space):
    model, calls = (
        build_tiny_model("PPO", create_tracer_envs("PPO", action_space=ACTION_SPACES[space])),
        iter(range(999)),
    )
    model.policy.action_net.register_forward_hook(lambda _, __, output: output * (NAN if next(calls) == 7 else 1))
    with pytest.warns(FaultWarning, match="action"):
        assert is_finite(model.learn(32))


def test_env_set_during_learn_is_validated():
    def replace_env(model):
        model.set_env(
            create_tracer_envs("SAC", {"faults": {3: {"obs": NAN}}}, observation_space=GOALS), force_reset=False
        )
        model.env.reset()

    with pytest.warns(FaultWarning, match="observation"):
        model = build_tiny_model("SAC", create_tracer_envs("SAC", {}, observation_space=GOALS)).learn(
            32, CallAt(10, replace_env)
        )
    assert th.isfinite(model.replay_buffer.sample(500).next_observations["observation"]).all()


def test_episode_with_a_clipped_infinite_reward_is_not_logged():
    env = gym.wrappers.ClipReward(Monitor(Tracer(faults={5: {"reward": INF}})), -2, 2)
    assert [episode["l"] for episode in build_tiny_model("PPO", env).learn(32).ep_info_buffer] == [12]
