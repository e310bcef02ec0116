"""The results that pass through shared memory, and the lifetime of that memory."""

import os
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_safe import FaultWarning, SafeSubprocVecEnv
from tests.helpers import NAN, Tracer, build_tiny_model

BOX, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
SPACES = [
    BOX,
    IMAGE,
    spaces.Box(-1, 1, (), np.float64),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary(3),
    spaces.Dict(image=IMAGE, vector=BOX, level=spaces.Discrete(3)),
    spaces.Tuple([spaces.MultiBinary(1), BOX]),
]


class SamplingEnv(gym.Env):
    """Observes samples of its space, and puts values of many types into its ``info``."""

    render_mode = "rgb_array"

    def __init__(self, space, action_space=BOX):
        self.observation_space, self.action_space = space, action_space

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {"options": options, "draw": self.np_random.random(2)}

    def step(self, action):
        draw = self.np_random.random()
        grid = np.arange(6, dtype=">i2").reshape(2, 3) * int(100 * draw)
        infos = [
            {},
            {"a": np.float64(draw), "b": np.float32(draw), 3: np.int64(2**62 + 1), "c": np.bool_(True), "d": None},
            {"nested": [{"x": grid.T}, (grid[:, ::2], np.array(7), np.zeros((0, 2)), np.array(["a"]))], "z": 1j},
            defaultdict(lambda: 0, wide=np.broadcast_to(draw, 20_000)),
        ]
        info = infos[self.np_random.integers(4)]
        if draw < 0.8:
            info["action"] = action
        return self.sample_observation(), draw, np.bool_(draw < 0.2), 0.1 < draw < 0.3, info

    def render(self):
        return self.np_random.integers(255, size=(2, 2, 3))


def sample_observation(space, _):
    space.seed(0)
    return space.sample()


def assert_deep_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(actual, dict):
        assert_deep_equal(list(actual.items()), list(expected.items()))
    elif isinstance(actual, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_deep_equal(*pair)
    elif isinstance(actual, np.ndarray):
        assert actual.dtype == expected.dtype and np.array_equal(actual, expected) and actual.flags.writeable
    else:
        assert actual == expected


def record_trajectory(env, actions, steps=20):
    env.seed(3)
    env.set_options({"level": 2})
    results = [env.reset(), list(env.reset_infos)]
    for _ in range(steps):
        results += [env.step(actions), list(env.reset_infos)]
    results += [env.env_method("reset", indices=[1]), env.step(actions), env.get_images(), env.reset()]
    env.close()
    return results


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_results_equal_those_of_dummy_vec_env(space):
    """One worker has two envs, and the other has one."""
    env_fns = [partial(SamplingEnv, space, space)] * 3
    actions = [space.sample() for _ in env_fns]
    actions = actions if space.shape is None else np.array(actions)
    actual = record_trajectory(SafeSubprocVecEnv(env_fns, "fork", n_workers=2), actions)
    assert_deep_equal(actual, record_trajectory(DummyVecEnv(env_fns), actions))


def test_results_are_equal_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    env_fns, actions = [partial(Tracer, 1)] * 2, np.ones((2, 2))
    with pytest.warns(UserWarning, match="render mode"):
        assert_deep_equal(
            record_trajectory(SafeSubprocVecEnv(env_fns, "fork"), actions),
            record_trajectory(DummyVecEnv(env_fns), actions),
        )
    assert not list(Path().iterdir())


@pytest.mark.parametrize("space", [spaces.Text(4), spaces.Dict(inner=spaces.Dict(level=spaces.Discrete(9)))])
def test_spaces_without_a_fixed_layout_match_subproc_vec_env(space):
    def collect_observations(cls):
        env = cls([partial(Tracer, length=2, observation_space=space)] * 2, "fork")
        env.set_attr("observe", sample_observation)
        results = [env.reset(), *(env.step(np.zeros((2, 2)))[0] for _ in range(3))]
        env.close()
        return results

    assert_deep_equal(collect_observations(SafeSubprocVecEnv), collect_observations(SubprocVecEnv))


def test_wrong_observation_shape_error_names_the_env():
    def make_env(size):
        return gym.wrappers.TransformObservation(SamplingEnv(BOX), lambda _: np.zeros(size), BOX)

    env = SafeSubprocVecEnv([partial(make_env, 3), partial(make_env, 4)], "fork")
    with pytest.raises(ValueError, match=r"envs \[1\] do not fit Box"):
        env.reset()
    env.close()


def test_nan_is_not_cast_to_an_integer():
    env_fns = [partial(Tracer, 0, faults, observation_space=IMAGE) for faults in ({}, {5: {"obs": NAN}})]
    env = SafeSubprocVecEnv([lambda make=make: Monitor(make()) for make in env_fns], "fork", n_workers=1)
    with pytest.warns(FaultWarning, match="observation.* from env 1"):
        model = build_tiny_model("PPO", env).learn(32)
    assert model.health.counts == {"observation": 1}
    env.close()


class BufferReusingEnv(gym.Env):
    """All envs of a process write into one array and one dict."""

    observation_space = action_space = spaces.Box(0, 99, (1,))
    state, info = np.zeros(1, np.float32), {}

    def __init__(self, first):
        self.first = first

    def write_state(self, value):
        self.state[0] = self.value = value
        self.info.update(value=value, **({"state": self.state} if self.first else {}))
        return self.state

    def reset(self, **_):
        return self.write_state(self.first), self.info

    def step(self, _):
        return self.write_state(self.value + 1), 1, self.value == self.first + 3, False, self.info


def test_reused_arrays_and_infos_are_copied():
    env = SafeSubprocVecEnv(
        [lambda first=first: Monitor(BufferReusingEnv(first)) for first in (0, 10)], "fork", n_workers=1
    )
    env.reset()
    steps = [env.step(np.zeros((2, 1))) for _ in range(4)]
    assert [step[0].ravel().tolist() for step in steps] == [[1, 11], [2, 12], [0, 10], [1, 11]]
    for step, age in zip(steps, (1, 2, 3, 1), strict=True):
        for info, value in zip(step[3], (age, 10 + age), strict=True):
            assert info["value"] == info.get("state", value) == info.get("terminal_observation", value) == value
            assert ("episode" in info) == ("terminal_observation" in info) == (age == 3)
    assert [info["value"] for info in env.reset_infos] == [0, 10]
    env.close()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="The memory is then a temporary file.")
def test_shared_memory_is_anonymous_and_released_on_close():
    def list_shared_memory_files(pid):
        files = [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()]
        files += Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {file for file in files if "/dev/shm" in file or "memfd:" in file}

    before, huge = list_shared_memory_files(os.getpid()), spaces.Box(0, 255, (2**22,), np.uint8)
    env = SafeSubprocVecEnv([partial(SamplingEnv, huge)] * 2, "fork")
    assert env.reset().shape == (2, 2**22)
    for pid in os.getpid(), env.processes[0].pid:
        assert (new := list_shared_memory_files(pid) - before) and all(
            file.endswith("/memfd:sb3_safe (deleted)") for file in new
        )
    env.close()
    assert list_shared_memory_files(os.getpid()) <= before


def test_idle_workers_use_no_cpu():
    env = SafeSubprocVecEnv([Tracer] * 2, "fork", n_workers=1)
    env.reset()
    for _ in range(200):
        env.step(np.zeros((2, 2)))
    worker = psutil.Process(env.processes[0].pid)
    before = sum(worker.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(worker.cpu_times()[:2]) - before < 0.05
    env.close()
