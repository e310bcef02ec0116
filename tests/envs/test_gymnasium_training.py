"""The algorithms on Gymnasium's vector envs: transitions, logs, faults, loading and resuming."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import sb3_safe
from sb3_safe import AutoResumeCallback, FaultWarning, GymnasiumVecEnv, SafeDQN, SafePPO
from sb3_safe.api import ALGORITHMS

ON_POLICY_SETTINGS = {"n_steps": 16, "seed": 0, "device": "cpu"}
OFF_POLICY_SETTINGS = {"learning_starts": 24, "batch_size": 8, "buffer_size": 600, "seed": 0, "device": "cpu"}
DISCRETE_ALGORITHMS = (sb3_safe.DQN, sb3_safe.QRDQN, sb3_safe.MaskablePPO)


class CounterVectorEnv(VectorEnv):
    """A NEXT_STEP env without reset_mask. Env ``i`` observes its step count, and ends after ``3 + i`` steps.

    Odd envs are truncated. ``nan_step`` makes env 0 return NaN from that call of ``step`` until a full reset.
    """

    def __init__(self, is_discrete=True, nan_step=None):
        self.num_envs, self.metadata = 3, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Box(0, 9, (2,))
        self.single_action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, 3)
        self.action_space = batch_space(self.single_action_space, 3)
        self.nan_step, self.call_count = nan_step, 0

    def get_observations(self):
        return np.stack([self.step_counts, self.lengths], axis=1).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.step_counts, self.lengths = np.zeros(3), np.arange(3.0, 6.0)
        return self.get_observations(), {}

    def step(self, actions):
        self.call_count += 1
        is_reset = self.step_counts == self.lengths
        self.step_counts = np.where(is_reset, 0, self.step_counts + 1)
        if self.call_count == self.nan_step:
            self.step_counts[0] = np.nan
        dones, is_odd = self.step_counts == self.lengths, np.arange(3) % 2 == 1
        return self.get_observations(), np.where(is_reset, np.nan, 1.0), dones & ~is_odd, dones & is_odd, {}

    def action_masks(self):
        return np.ones((3, 2), bool)


def create_model(model_class, env, **settings):
    is_off_policy = issubclass(model_class, OffPolicyAlgorithm)
    defaults = OFF_POLICY_SETTINGS if is_off_policy else ON_POLICY_SETTINGS
    if not is_off_policy and "A2C" not in model_class.__name__:
        defaults = defaults | {"batch_size": 16}
    if "PPO" in model_class.__name__:
        defaults = defaults | {"n_epochs": 2}
    policy = "MlpLstmPolicy" if "Recurrent" in model_class.__name__ else "MlpPolicy"
    return model_class(policy, env, policy_kwargs={"net_arch": [8]}, **defaults | settings)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("name", "env_id"), [("PPO", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_weights_equal_those_of_sb3_on_dummy_vec_env(name, env_id, mode):
    vector_env = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode}, max_episode_steps=13)
    actual = create_model(getattr(sb3_safe, name), vector_env, fast=False).learn(96)
    reference_env = make_vec_env(lambda: gym.make(env_id, max_episode_steps=13), 3)
    expected = create_model(getattr(sb3, name), reference_env).learn(96)
    np.testing.assert_array_equal(actual.policy.parameters_to_vector(), expected.policy.parameters_to_vector())
    assert [info["r"] for info in actual.ep_info_buffer] == pytest.approx([i["r"] for i in expected.ep_info_buffer])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model_class", ALGORITHMS)
def test_autoreset_steps_are_neither_trained_on_nor_faults(model_class):
    model = create_model(model_class, CounterVectorEnv(model_class in DISCRETE_ALGORITHMS), on_fault="raise")
    is_off_policy, trained_observations = isinstance(model, OffPolicyAlgorithm), []
    if not is_off_policy:
        model.policy.features_extractor.register_forward_pre_hook(
            lambda _, inputs: trained_observations.extend(inputs[0].tolist() if th.is_grad_enabled() else [])
        )
    assert model.learn(48).health.total == 0
    assert sorted((info["r"], info["l"]) for info in model.ep_info_buffer) == [(3, 3)] * 4 + [(4, 4)] * 3 + [(5, 5)] * 2
    if is_off_policy:
        batch = model.replay_buffer.sample(500)
        np.testing.assert_array_equal(batch.next_observations - batch.observations, [[1, 0]] * 500)
        step_counts, lengths = batch.next_observations.T
        np.testing.assert_array_equal(batch.dones[:, 0], (step_counts == lengths) & (lengths != 4))
        assert model._episode_num == 9
    else:
        expected = np.arange(1, 17)[:, None] % np.arange(4, 7) == 0
        np.testing.assert_array_equal(model.sample_filter.left_out, expected)
        # Of the 39 real steps, 11 start an episode. A placeholder would add to those. RecurrentPPO pads with zeros.
        is_first = [step_count == 0 for step_count, length in trained_observations if length]
        assert np.mean(is_first) == pytest.approx(11 / 39)


def test_max_episodes_callback_does_not_count_autoreset_steps():
    """The callback multiplies its argument by the number of envs. The ninth episode ends at step 15."""
    model = create_model(SafePPO, CounterVectorEnv()).learn(480, StopTrainingOnMaxEpisodes(3))
    assert model.num_timesteps == 15 * 3


def test_time_limit_is_bootstrapped_before_an_autoreset_step():
    model = create_model(SafePPO, CounterVectorEnv(), learning_rate=0.0, gamma=0.5).learn(48)
    final_value = model.policy.predict_values(model.policy.obs_to_tensor(np.float32([4, 4]))[0]).item()
    returns = model.rollout_buffer.returns.reshape(3, 16)
    assert (returns[0, 2], returns[1, 3]) == pytest.approx((1, 1 + 0.5 * final_value))


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_sb3_wrappers_and_evaluation_ignore_autoreset_steps():
    def create_env(monitor_path=None):
        return VecNormalize(VecMonitor(GymnasiumVecEnv(CounterVectorEnv()), monitor_path))

    callback = EvalCallback(create_env(), eval_freq=16, n_eval_episodes=9, verbose=0)
    model = create_model(SafePPO, create_env("logs/0")).learn(48, callback)
    assert callback.last_mean_reward == 4 and model.health.total == 0
    assert sorted(load_results("logs").r) == [3] * 4 + [4] * 3 + [5] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_fault_resets_only_its_own_env(mode):
    rewards = iter([1.0] * 4 + [np.nan] + [1.0] * 99)
    env_functions = [
        lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: next(rewards)),
        lambda: gym.make("Pendulum-v1"),
    ]
    with pytest.warns(FaultWarning, match="env 0"):
        model = create_model(SafePPO, SyncVectorEnv(env_functions, autoreset_mode=mode)).learn(32)
    assert model.health.total == 1 and model.env.get_attr("_elapsed_steps") == [11, 16]


def test_persistent_fault_without_reset_mask_leads_to_a_full_reset():
    with pytest.warns(FaultWarning):
        model = create_model(SafeDQN, CounterVectorEnv(nan_step=2)).learn(300)
    assert model.health.total <= 5 and np.isfinite(model.replay_buffer.observations).all()
    assert [info["l"] for info in model.ep_info_buffer].count(3) >= 20


def test_load_and_set_env_accept_a_vector_env():
    create_model(SafePPO, CounterVectorEnv()).save("model")
    model = SafePPO.load("model", CounterVectorEnv()).learn(48)
    model.set_env(vector_env := CounterVectorEnv())
    assert model.learn(48).env.vector_env is vector_env and vector_env.call_count == 16


@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_run_resumes_on_the_same_env_only(vectorization_mode):
    def train(total_timesteps, **env_kwargs):
        env = gym.make_vec("CartPole-v1", 2, vectorization_mode, **env_kwargs)
        return create_model(SafePPO, env).learn(total_timesteps, AutoResumeCallback("run", 32))

    first_episodes = list(train(128).ep_info_buffer)
    assert first_episodes and list(train(192).ep_info_buffer)[: len(first_episodes)] == first_episodes
    with pytest.raises(ValueError, match="sutton_barto_reward"):
        train(192, sutton_barto_reward=True)
