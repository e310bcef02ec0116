import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from tests.guards.helpers import create_forked_vec_env
from tests.helpers import Tracer, TransformWrapper, build_tiny_model, flatten_weights, get_sb3_class


class StepCounterEnv(gym.Env):
    """Observes the step of its episode, in one array and with one ``info`` if it is to ``reuse`` them."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, reuse, length, is_dict=False, info=None):
        box = spaces.Box(0, 9, (1,))
        self.observation_space = spaces.Dict(step=box) if is_dict else box
        self.reuse, self.length, self.is_dict = reuse, length, is_dict
        self.state, self.info = np.zeros(1, np.float32), {} if info is None else info

    def observe(self):
        state = self.state if self.reuse else self.state.copy()
        return {"step": state} if self.is_dict else state

    def reset(self, seed=None, options=None):
        self.state[0] = 0
        return self.observe(), {}

    def step(self, action):
        self.state += 1
        return (
            self.observe(),
            float(self.state[0]),
            False,
            self.state[0] == self.length,
            self.info if self.reuse else {},
        )


class PreallocatedVecEnv(DummyVecEnv):
    """Returns its own buffers from every step."""

    def _obs_from_buf(self):
        return self.buf_obs.get(None, self.buf_obs)

    def step_wait(self):
        return super().step_wait()[0], self.buf_rews, self.buf_dones, self.buf_infos


def wrap_with_reused_array(env):
    batch = np.zeros((env.num_envs, 1), np.float32)
    return TransformWrapper(env, lambda array, step: array if step is None else np.add(array, 0, out=batch))


def make_counter_envs(reuse, vec_env=DummyVecEnv, **settings):
    return vec_env([lambda length=length: Monitor(StepCounterEnv(reuse, length, **settings)) for length in (5, 7)])


def train_and_summarize(model):
    model.learn(32)
    return flatten_weights(model).tolist(), [(each["r"], each["l"]) for each in model.ep_info_buffer]


@pytest.mark.parametrize("name", ["A2C", "SAC"])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: VecNormalize(VecFrameStack(env, 2))], ids=["bare", "wrapped"]
)
@pytest.mark.parametrize(
    ("make_reusing_envs", "is_dict"),
    [
        (lambda: make_counter_envs(True), False),
        (lambda: make_counter_envs(True, is_dict=True), True),
        (lambda: make_counter_envs(True, info={}), False),
        (lambda: make_counter_envs(True, PreallocatedVecEnv), False),
        (lambda: make_counter_envs(True, PreallocatedVecEnv, is_dict=True), True),
        (lambda: wrap_with_reused_array(make_counter_envs(False)), False),
    ],
    ids=["env", "dict env", "one info for all envs", "VecEnv", "dict VecEnv", "wrapper"],
)
def test_reused_outputs_change_neither_weights_nor_episode_statistics(name, wrap, make_reusing_envs, is_dict):
    settings = {"train_freq": 8} if name == "SAC" else {}
    expected = train_and_summarize(
        build_tiny_model(name, wrap(make_counter_envs(False, is_dict=is_dict)), cls=get_sb3_class(name), **settings)
    )
    assert train_and_summarize(build_tiny_model(name, wrap(make_reusing_envs()), fast=False, **settings)) == expected


def test_reusing_env_in_a_subprocess_keeps_its_terminal_observation_and_counts_each_episode_once():
    env = make_counter_envs(True, create_forked_vec_env)
    model = build_tiny_model("SAC", env, train_freq=8).learn(32)
    assert [each["l"] for each in model.ep_info_buffer] == [5, 7, 5, 7, 5]
    assert model.replay_buffer.next_observations[:10, 0, 0].tolist() == [1, 2, 3, 4, 5] * 2
    env.close()


def test_terminal_info_stored_by_a_wrapper_is_not_modified():
    class InfoRecorder(gym.Wrapper):
        def step(self, action):
            infos.append((result := self.env.step(action))[4])
            return result

    infos = []
    build_tiny_model("PPO", DummyVecEnv([lambda: InfoRecorder(Monitor(Tracer()))])).learn(16)
    assert infos[11]["episode"]["l"] == 12


def test_vec_monitor_above_a_reusing_vec_env_counts_whole_episodes():
    env = VecMonitor(PreallocatedVecEnv([lambda: StepCounterEnv(True, 5)]))
    assert [each["r"] for each in build_tiny_model("PPO", env).learn(16).ep_info_buffer] == [15] * 3
