"""FrameStackReplayBuffer against SB3's ReplayBuffer and NStepReplayBuffer, on the same transitions."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_safe.buffers.frame_stack import FrameStackReplayBuffer
from sb3_safe.buffers.memory import compute_buffer_bytes
from sb3_safe.envs.gymnasium_vec_env import GymnasiumVecEnv

ACTION_SPACE = spaces.Discrete(3)


class FrameEnv(gym.Env):
    """Its frames are random, blank or repeated. A float frame may contain -0.0 and NaN."""

    action_space = ACTION_SPACE

    def __init__(self, shape, dtype=np.uint8, end_probability=0.1, blank_probability=0.2):
        self.observation_space = spaces.Box(0, 255, shape, dtype)
        self.end_probability, self.blank_probability = end_probability, blank_probability

    def create_frame(self):
        space = self.observation_space
        if self.np_random.random() < self.blank_probability:
            return np.full(space.shape, self.np_random.choice([0.0, -0.0]), space.dtype)
        values = np.arange(256) if space.dtype == np.uint8 else [0.0, -0.0, 0.1, np.nan]
        return self.np_random.choice(values, space.shape).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.create_frame(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < self.end_probability).tolist()
        return self.create_frame(), self.np_random.normal(), terminated, truncated, {}


def create_stacked_env(kind, env_count, stack_size, frame_length=6, **env_kwargs):
    def create_vec_env(shape, dtype=np.uint8):
        return DummyVecEnv([lambda: FrameEnv(shape, dtype, **env_kwargs)] * env_count)

    def create_gymnasium_env():
        env = FrameEnv((frame_length, frame_length), **env_kwargs)
        return gym.wrappers.FrameStackObservation(env, stack_size, padding_type=kind.removeprefix("gymnasium_"))

    if kind.startswith("gymnasium_"):
        return GymnasiumVecEnv(SyncVectorEnv([create_gymnasium_env] * env_count))
    if kind == "float_vector":
        return VecFrameStack(create_vec_env((frame_length**2,), np.float64), stack_size)
    if kind == "unstacked":
        return create_vec_env((stack_size, frame_length, frame_length))
    env = VecFrameStack(create_vec_env((frame_length, frame_length, 1 if kind == "gray" else 3)), stack_size, "last")
    return env if kind == "channel_last" else VecTransposeImage(env, skip=stack_size * 3 >= frame_length)


STACK_KINDS = ["gray", "rgb", "channel_last", "float_vector", "gymnasium_reset", "gymnasium_zero"]


def generate_transitions(env, seed, step_count, skip_probability=0.0):
    """Yield the arguments of ``add`` as SB3's off-policy algorithms build them."""
    generator = np.random.default_rng(seed)
    env.seed(seed)
    observations = env.reset().copy()
    for _ in range(step_count):
        actions = generator.integers(3, size=env.num_envs)
        new_observations, rewards, dones, infos = env.step(actions)
        next_observations = new_observations.copy()
        for index in np.flatnonzero(dones):
            next_observations[index] = infos[index]["terminal_observation"]
        if generator.random() >= skip_probability:
            yield observations, next_observations, actions, rewards, dones, infos
        observations = new_observations.copy()


def assert_identical(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype, actual.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


def assert_same_samples(actual_buffer, expected_buffer, env=None):
    results = []
    for buffer in (actual_buffer, expected_buffer):
        np.random.seed(buffer.pos)
        results.append([field.numpy() for field in buffer.sample(8, env) if field is not None] + [np.random.rand()])
    for actual, expected in zip(*results, strict=True):
        assert_identical(actual, expected)
    for name in ("observations", "next_observations"):
        rows = slice(expected_buffer.size())
        assert_identical(getattr(actual_buffer, name)[rows], getattr(expected_buffer, name)[rows])


def create_buffers(env, buffer_size, n_steps=1, **kwargs):
    arguments = (buffer_size, env.observation_space, ACTION_SPACE, "cpu", env.num_envs)
    if n_steps > 1:
        kwargs |= {"n_steps": n_steps, "gamma": 0.9}
    reference_class = NStepReplayBuffer if n_steps > 1 else ReplayBuffer
    return FrameStackReplayBuffer(*arguments, **kwargs), reference_class(*arguments, **kwargs)


@settings(max_examples=80)
@given(
    kind=st.sampled_from([*STACK_KINDS, "unstacked"]),
    env_count=st.integers(1, 3),
    stack_size=st.integers(1, 5),
    buffer_size=st.integers(1, 40),
    n_steps=st.sampled_from([1, 3]),
    handle_timeout_termination=st.booleans(),
    end_probability=st.sampled_from([0.0, 0.1, 0.7]),
    blank_probability=st.sampled_from([0.0, 0.3, 0.9]),
    skip_probability=st.sampled_from([0.0, 0.2]),
    pickle_step=st.integers(0, 50),
    reset_step=st.integers(0, 150),
    seed=st.integers(0, 2**31),
)
def test_samples_equal_those_of_sb3(
    kind,
    env_count,
    stack_size,
    buffer_size,
    n_steps,
    handle_timeout_termination,
    end_probability,
    blank_probability,
    skip_probability,
    pickle_step,
    reset_step,
    seed,
):
    env = create_stacked_env(
        kind, env_count, stack_size, end_probability=end_probability, blank_probability=blank_probability
    )
    actual, expected = create_buffers(env, buffer_size, n_steps, handle_timeout_termination=handle_timeout_termination)
    for step, transition in enumerate(generate_transitions(env, seed, 50, skip_probability)):
        if step == pickle_step:
            actual = pickle.loads(pickle.dumps(actual, protocol=4 + seed % 2))
        for buffer in (actual, expected):
            if step == reset_step:
                buffer.reset()
            buffer.add(*transition)
        # The caller may reuse its arrays.
        transition[1][:] = 7
        assert_same_samples(actual, expected)


@pytest.mark.parametrize("stack_size", [2, 4, 6])
@pytest.mark.parametrize("kind", STACK_KINDS)
def test_each_frame_is_stored_once(kind, stack_size):
    env = create_stacked_env(kind, 2, stack_size, frame_length=20, end_probability=0.01)
    actual, expected = create_buffers(env, 300)
    for transition in generate_transitions(env, 0, 400):
        actual.add(*transition)
    assert compute_buffer_bytes(actual) < 1.3 * compute_buffer_bytes(expected) / (2 * stack_size)


def test_layout_is_detected_after_a_long_blank_start():
    env = create_stacked_env("rgb", 1, 3, frame_length=20, end_probability=0, blank_probability=1)
    actual, expected = create_buffers(env, 50)
    for step, transition in enumerate(generate_transitions(env, 0, 150)):
        env.set_attr("blank_probability", float(step < 100))
        actual.add(*transition)
        expected.add(*transition)
    assert actual.observation_storage.store.layout.stack_size == 3
    assert_same_samples(actual, expected)


def test_large_buffer_of_unstacked_observations_warns():
    env = create_stacked_env("unstacked", 1, 4, frame_length=20, blank_probability=0)
    buffer = FrameStackReplayBuffer(100_000, env.observation_space, ACTION_SPACE)
    with pytest.warns(UserWarning, match="buffer_size=100,000 found no frames to share") as caught:
        for transition in generate_transitions(env, 0, 50):
            buffer.add(*transition)
    assert len(caught) == 1


@pytest.fixture
def filled_buffers():
    env = create_stacked_env("gymnasium_zero", 2, 4)
    buffers = create_buffers(env, 20)
    for transition in generate_transitions(env, 0, 15):
        for buffer in buffers:
            buffer.add(*transition)
    return buffers


def test_samples_are_normalized_as_in_sb3(filled_buffers):
    env = VecNormalize(create_stacked_env("gymnasium_zero", 2, 4))
    list(generate_transitions(env, 0, 5))
    assert_same_samples(*filled_buffers, env)


@pytest.mark.parametrize(
    "key", [3, -1, np.s_[2:5], np.s_[1, 0], np.s_[[1, 4], :], np.s_[:, 1, 2:], np.s_[2, ...], ..., np.eye(10, 2) > 0]
)
def test_observations_are_indexed_like_an_array(filled_buffers, key):
    actual, expected = filled_buffers
    assert_identical(actual.observations[key], expected.observations[key])
    assert_identical(actual.next_observations, expected.next_observations)


def test_unsupported_access_raises(filled_buffers):
    buffer = filled_buffers[0]
    with pytest.raises(IndexError, match="rows and envs first"):
        buffer.observations[..., 0]
    with pytest.raises(TypeError, match="assignment"):
        buffer.observations[0] = 0
    buffer.pos = 0
    with pytest.raises(RuntimeError, match="pos was changed from 5 to 0"):
        buffer.add(*next(generate_transitions(create_stacked_env("gymnasium_zero", 2, 4), 0, 1)))


def test_deep_copy_is_independent(filled_buffers):
    actual, expected = filled_buffers
    duplicate = copy.deepcopy(actual)
    for transition in generate_transitions(create_stacked_env("gymnasium_zero", 2, 4), 1, 15):
        actual.add(*transition)
    assert_same_samples(duplicate, expected)


def test_pickle_omits_unused_frames():
    buffer = FrameStackReplayBuffer(1000, spaces.Box(0, 255, (4, 84, 84), np.uint8), ACTION_SPACE)
    assert len(pickle.dumps(buffer)) < compute_buffer_bytes(buffer) / 20


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (spaces.Dict({"image": spaces.Box(0, 1, (4,))}), {}, "not Dict"),
        (spaces.Box(0, 1, (4,)), {"optimize_memory_usage": True}, "optimize_memory_usage"),
    ],
)
def test_unsupported_arguments_raise(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        FrameStackReplayBuffer(10, space, ACTION_SPACE, **kwargs)
