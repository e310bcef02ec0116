"""Small real envs and models that the tests share."""

import base64
import copy
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

import sb3_safe
from sb3_safe.algorithms.runtime import get_runtime

ROOT = Path(__file__).parent.parent
NAN, INF = float("nan"), float("inf")
ON_POLICY = ["PPO", "A2C", "TRPO", "MaskablePPO", "RecurrentPPO"]
OFF_POLICY = ["SAC", "TD3", "DDPG", "TQC", "CrossQ", "DQN", "QRDQN"]
ALL = ON_POLICY + OFF_POLICY

BOX, DISCRETE = spaces.Box(-2, 2, (2,)), spaces.Discrete(3)
ACTION_SPACES = {
    "box": BOX,
    "discrete": DISCRETE,
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(3),
}
VECTOR = spaces.Box(-INF, INF, (4,), np.float64)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)


class Tracer(gym.Env):
    """Observes ``[name, steps so far, resets so far, noise] / 100``, so that any sample can be traced to its step.

    It pays about 1. ``faults`` maps a step's number to a dict that replaces its ``obs`` (the last element),
    ``reward``, ``terminated``, ``info`` or ``mask``. ``bad_resets`` holds the numbers of resets that give NaN.
    """

    def __init__(self, name=0, faults=None, bad_resets=(), length=12, action_space=BOX, observation_space=VECTOR):
        self.action_space, self.observation_space = copy.deepcopy((action_space, observation_space))
        self.name, self.faults, self.bad_resets, self.length = name, faults or {}, bad_resets, length
        self.steps = self.resets = self.age = 0
        self.actions, self.legal = [], True

    def observe(self, space, last):
        if isinstance(space, spaces.Dict):
            return {key: self.observe(item, last) for key, item in space.items()}
        if isinstance(space, spaces.Discrete):
            return int(self.np_random.integers(space.n))
        if len(space.shape) == 3:
            image = self.np_random.integers(255, size=space.shape).astype(space.dtype)
            return image if last is None else image + last
        noise = self.np_random.normal() if last is None else last
        return np.array([self.name / 100, self.steps / 100, self.resets / 100, noise])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets, self.age, self.legal = self.resets + 1, 0, True
        return self.observe(self.observation_space, NAN if self.resets in self.bad_resets else None), {}

    def step(self, action):
        assert np.isfinite(action).all() and self.legal
        self.steps, self.age = self.steps + 1, self.age + 1
        self.actions.append(action)
        fault = self.faults(self.steps) if callable(self.faults) else self.faults.get(self.steps, {})
        self.legal = fault.get("mask", True)
        reward = fault.get("reward", 1 + 0.1 * float(np.tanh(np.sum(action))))
        observation = self.observe(self.observation_space, fault.get("obs"))
        return observation, reward, fault.get("terminated", False), self.age >= self.length, dict(fault.get("info", {}))

    def action_masks(self):
        size = spaces.flatdim(self.action_space) * (2 if isinstance(self.action_space, spaces.MultiBinary) else 1)
        return (np.arange(size) != self.steps % size) & self.legal

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)


class ThirdPartyVecEnv(VecEnv):
    """Steps in ``step`` or ``step_wait``, returns read-only arrays, and cannot reset one env."""

    def __init__(self, env_fns):
        self.inner = DummyVecEnv(env_fns)
        super().__init__(len(env_fns), self.inner.observation_space, self.inner.action_space)

    def step(self, actions):
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions):
        self.inner.step_async(actions)

    def step_wait(self):
        result = self.inner.step_wait()
        for array in result[1:3]:
            array.flags.writeable = False
        return result

    def reset(self):
        return self.inner.reset()

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper, indices=None):
        return [False] * self.num_envs

    def has_attr(self, name):
        return self.inner.has_attr(name)

    def env_method(self, name, *args, **kwargs):
        if name != "action_masks":
            raise NotImplementedError
        return self.inner.env_method(name, *args, **kwargs)

    def close(self, *args):
        pass

    set_attr = close


class TransformWrapper(VecEnvWrapper):
    """A wrapper of the user's. It applies ``change(array, step)`` to the observations, or else to the rewards."""

    def __init__(self, venv, change=lambda array, step: array, rewards=False):
        super().__init__(venv)
        self.change, self.rewards, self.steps, self.saw_nan = change, rewards, 0, False

    def reset(self):
        return self.venv.reset() if self.rewards else self.change(self.venv.reset(), 0)

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.steps += 1
        self.saw_nan |= bool(np.isnan(observations).any() or np.isnan(rewards).any())
        if self.rewards:
            return observations, self.change(rewards, self.steps), dones, infos
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self.change(info["terminal_observation"], None)
        return self.change(observations, self.steps), rewards, dones, infos


def create_tracer_envs(algorithm, *settings, vec_env=DummyVecEnv, **shared):
    """One monitored Tracer for each dict of settings, with an action space that suits the algorithm."""
    shared.setdefault("action_space", DISCRETE if algorithm in ("DQN", "QRDQN", "MaskablePPO") else BOX)
    return vec_env(
        [lambda i=i, own=own: Monitor(Tracer(i, **shared, **own)) for i, own in enumerate(settings or [{}, {}])]
    )


def get_sb3_class(name):
    return getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)


def build_tiny_model(name, env=None, *, cls=None, policy=None, **settings):
    """A tiny model, of the Safe class unless another is given."""
    env = create_tracer_envs(name) if env is None else env
    if name in OFF_POLICY:
        defaults = {"buffer_size": 600, "learning_starts": 8, "batch_size": 16, "train_freq": 1}
    else:
        defaults = {"A2C": {"n_steps": 16}, "TRPO": {"n_steps": 16, "batch_size": 16, "n_critic_updates": 2}}.get(
            name, {"n_steps": 16, "batch_size": 16, "n_epochs": 3}
        )
    policy_kwargs = {"net_arch": [8], **({"lstm_hidden_size": 4} if name == "RecurrentPPO" else {})}
    policy_kwargs |= copy.deepcopy(settings.pop("policy_kwargs", {}))
    space = getattr(env, "observation_space", VECTOR)
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if len(space.shape) == 3 else "Mlp"
    policy = policy or kind + "Lstm" * (name == "RecurrentPPO") + "Policy"
    cls = cls or getattr(sb3_safe, f"Safe{name}")
    return cls(policy, env, policy_kwargs=policy_kwargs, **{"seed": 0, "device": "cpu", **defaults, **settings})


def flatten_weights(model):
    return th.cat([value.detach().flatten().float() for value in model.policy.state_dict().values()]).cpu()


def is_finite(value):
    if hasattr(value, "get_parameters"):
        value = value.get_parameters()
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    return not isinstance(value, th.Tensor) or bool(value.isfinite().all())


def get_origins(observations):
    """The (env, step, episode) of each of a Tracer's observations."""
    rows = observations.numpy(force=True) if th.is_tensor(observations) else np.asarray(observations)
    return [tuple(row) for row in np.rint(rows[:, :3] * 100).astype(int).tolist()]


def count_launches(model, part):
    """How often the current graphs of "acting", "predict" or "update" have been launched."""
    return get_runtime(model).tools.engine.functions[part.replace("update", "the update")].launch_count


class CallAt(BaseCallback):
    """Calls ``action(model)`` after step number ``at`` (of all envs together), or at each ``"rollout_end"``."""

    def __init__(self, at, action):
        super().__init__()
        self.at, self.action = at, action

    def _on_step(self):
        if self.n_calls == self.at:
            self.action(self.model)
        return True

    def _on_rollout_end(self):
        if self.at == "rollout_end":
            self.action(self.model)


def record_trained_samples(model):
    """Return a list that fills with the origins of the samples in each forward pass that takes a gradient."""
    batches = []

    def record_inputs(_, inputs):
        if th.is_grad_enabled():
            # RecurrentPPO pads with zeros, which no Tracer gives: it counts resets from 1.
            batches.append([origin for origin in get_origins(inputs[0]) if origin != (0, 0, 0)])

    model.policy.features_extractor.register_forward_pre_hook(record_inputs)
    return batches


def get_messages(caught, category=sb3_safe.FaultWarning):
    """The caught warnings of one category. The collector may add a ResourceWarning at any time."""
    return [str(warning.message) for warning in caught if warning.category is category]


def run_python(*args):
    """Run a Python process, and return its output."""
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def rewrite_zip(path, changes):
    """Pass each named entry of a zip through its function. An entry whose function is None is dropped."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert changes.keys() <= entries.keys()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            if change := changes.get(name, bytes):
                archive.writestr(name, change(content))


def create_pickle_replacer(name, content):
    """A change to a zip's ``data`` that gives one attribute this pickle."""
    entry = {":serialized:": base64.b64encode(content).decode()}
    return lambda data: json.dumps({**json.loads(data), name: entry})
