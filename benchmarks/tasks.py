"""The tasks of ``speed.py``, and the worker that times one of them for each line on its input."""

import argparse
import contextlib
import importlib
import io
import resource
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import Tensor, nn


class OwnExtractor(BaseFeaturesExtractor):
    """A small network of the user's."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 64)
        self.project, self.norm = nn.Linear(space.shape[0], 64), nn.LayerNorm(64)

    def forward(self, observations: Tensor) -> Tensor:
        return self.norm(self.project(observations / np.sqrt(self.project.in_features))).relu()


@dataclass
class Task:
    """One timed job. ``steps`` is the length of a round, and ``safe_settings`` are for the Safe class alone.

    With ``zoo``, RL Zoo builds the env and the model from its own settings, and ``settings`` override those.
    """

    algorithm: str
    env: str
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    safe_settings: dict[str, Any] = field(default_factory=dict)
    extra: str = ""
    zoo: bool = False


def create_zoo_task(algorithm: str, env: str, steps: int, **settings: Any) -> Task:
    """Return a task with RL Zoo's settings. Off-policy training starts early, so that the rounds time it."""
    on_policy = algorithm in ("PPO", "A2C", "TRPO", "RecurrentPPO")
    return Task(algorithm, env, steps, settings if on_policy else {"learning_starts": 100, **settings}, zoo=True)


CARTPOLE, CHEETAH, PENDULUM, HOPPER, PONG = (
    "CartPole-v1",
    "HalfCheetah-v4",
    "Pendulum-v1",
    "Hopper-v4",
    "PongNoFrameskip-v4",
)
SMALL = {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
ZOO = {
    "PPO CartPole": create_zoo_task("PPO", CARTPOLE, 2048),
    "PPO Acrobot": create_zoo_task("PPO", "Acrobot-v1", 4096),
    "PPO Hopper": create_zoo_task("PPO", HOPPER, 1024),
    "PPO HalfCheetah, own extractor": create_zoo_task(
        "PPO", CHEETAH, 1024, policy_kwargs={"features_extractor_class": OwnExtractor}, n_epochs=10
    ),
    "PPO Pong": create_zoo_task("PPO", PONG, 1024),
    "RecurrentPPO CartPoleNoVel": create_zoo_task("RecurrentPPO", "CartPoleNoVel-v1", 512),
    "RecurrentPPO PendulumNoVel": create_zoo_task("RecurrentPPO", "PendulumNoVel-v1", 1024, n_steps=256),
    "A2C CartPole": create_zoo_task("A2C", CARTPOLE, 4000),
    "TRPO Hopper": create_zoo_task("TRPO", HOPPER, 2048),
    "DQN CartPole": create_zoo_task("DQN", CARTPOLE, 1024),
    "DQN Pong": create_zoo_task("DQN", PONG, 200, buffer_size=5000),
    "QRDQN CartPole": create_zoo_task("QRDQN", CARTPOLE, 768),
    "SAC Hopper": create_zoo_task("SAC", HOPPER, 120),
    "SAC MountainCarContinuous": create_zoo_task("SAC", "MountainCarContinuous-v0", 160),
    "TD3 Hopper": create_zoo_task("TD3", HOPPER, 120),
    "TQC Hopper": create_zoo_task("TQC", HOPPER, 100),
    "CrossQ Pendulum": create_zoo_task("CrossQ", PENDULUM, 100),
}
# Nothing was tuned on these.
OTHER_ZOO = {
    "PPO Pendulum": create_zoo_task("PPO", PENDULUM, 4096),
    "PPO Walker2d": create_zoo_task("PPO", "Walker2d-v4", 512),
    "A2C Acrobot": create_zoo_task("A2C", "Acrobot-v1", 4000),
    "A2C Pendulum": create_zoo_task("A2C", PENDULUM, 3200),
    "TRPO CartPole": create_zoo_task("TRPO", CARTPOLE, 2048),
    "DQN Acrobot": create_zoo_task("DQN", "Acrobot-v1", 300),
    "QRDQN MountainCar": create_zoo_task("QRDQN", "MountainCar-v0", 480),
    "DDPG Pendulum": create_zoo_task("DDPG", PENDULUM, 100),
    "TQC Pendulum": create_zoo_task("TQC", PENDULUM, 100),
    "CrossQ Hopper": create_zoo_task("CrossQ", HOPPER, 24),
}
DEFAULTS = {
    "PPO CartPole": Task("PPO", CARTPOLE, 2048, extra="callback"),
    "PPO HalfCheetah": Task("PPO", CHEETAH, 2048, extra="callback"),
    "SAC HalfCheetah": Task("SAC", CHEETAH, 200),
    "SAC Pendulum, 64x64": Task("SAC", PENDULUM, 400, SMALL),
}
WIDTH = {
    "PPO, 64 envs": Task("PPO", CARTPOLE, 8192, {"n_steps": 128, "batch_size": 512}, 64),
    "PPO, VecNormalize": Task("PPO", CHEETAH, 2048, extra="normalize"),
    "PPO, Dict observations": Task("PPO", CARTPOLE, 2048, extra="dict"),
    "PPO, Discrete observations": Task("PPO", "FrozenLake-v1", 2048),
    "PPO, MultiDiscrete observations": Task("PPO", CARTPOLE, 2048, extra="multi-discrete"),
    "PPO, an image in a Dict": Task("PPO", CARTPOLE, 2048, {"n_steps": 256, "n_epochs": 4}, extra="image dict"),
    "PPO, 10,000 actions": Task("PPO", CARTPOLE, 512, {"n_steps": 512, "batch_size": 512}, extra="many actions"),
    "PPO, 512x512": Task("PPO", CHEETAH, 1024, {"n_steps": 1024, "policy_kwargs": {"net_arch": [512, 512]}}),
    "PPO, a mask": Task("PPO", CARTPOLE, 2048, extra="mask"),
    "PPO, KL penalty": Task("PPO", CHEETAH, 2048, safe_settings={"kl_coef": 0.2}),
    "PPO, a hook on each gradient": Task("PPO", CARTPOLE, 2048, extra="hooks"),
    "MaskablePPO": Task("MaskablePPO", CARTPOLE, 1024, {"n_steps": 1024}),
    "PPO predict": Task("PPO", CARTPOLE, 4000, extra="predict"),
    "SAC predict": Task("SAC", CHEETAH, 4000, extra="predict"),
    "PPO evaluate_policy": Task("PPO", PENDULUM, 4000, extra="evaluate"),
}
SUITES = {"zoo": ZOO, "other-zoo": OTHER_ZOO, "defaults": DEFAULTS, "width": WIDTH}


def wrap_env(env: gym.Env, extra: str) -> gym.Env:
    """Give CartPole the spaces that a task asks for."""
    vector, image = env.observation_space, gym.spaces.Box(0, 255, (3, 64, 64), np.uint8)
    observations = {
        "dict": (lambda obs: {"a": obs, "b": obs}, gym.spaces.Dict(a=vector, b=vector)),
        "multi-discrete": (lambda obs: np.digitize(obs, [-0.1, 0, 0.1]), gym.spaces.MultiDiscrete([4] * 4)),
        "image dict": (
            lambda obs: {"a": obs, "b": np.full(image.shape, 9, np.uint8)},
            gym.spaces.Dict(a=vector, b=image),
        ),
    }
    if extra in observations:
        env = gym.wrappers.TransformObservation(env, *observations[extra])
    if extra == "many actions":
        env = gym.wrappers.TransformAction(env, lambda action: action % 2, gym.spaces.Discrete(10_000))
    env.action_masks = lambda: np.ones(2, bool)
    return env


def get_algorithm(library: str, name: str) -> type | None:
    """Return a library's class for an algorithm, if it has one."""
    modules = {"safe": ["sb3_safe"], "sbx": ["sbx"], "sb3": ["stable_baselines3", "sb3_contrib"]}[library]
    classes = (getattr(importlib.import_module(each), "Safe" * (library == "safe") + name, None) for each in modules)
    return next(filter(None, classes), None)


def create_model(cls: type, task: Task, safe_settings: dict[str, Any], device: str = "cpu") -> Any:
    """Build the task's env and model."""
    if task.env == PONG:
        gym.register_envs(importlib.import_module("ale_py"))
    if task.zoo:
        name = "ppo_lstm" if task.algorithm == "RecurrentPPO" else task.algorithm.lower()
        importlib.import_module("rl_zoo3").ALGOS[name] = cls
        settings = {
            "eval_freq": -1,
            "save_freq": -1,
            "seed": 0,
            "verbose": 0,
            "device": device,
            "hyperparams": task.settings,
        }
        manager = importlib.import_module("rl_zoo3.exp_manager").ExperimentManager
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
            return manager(argparse.Namespace(track=False), name, task.env, directory, **settings).setup_experiment()[0]
    if task.env == PONG:
        policy, env = "CnnPolicy", VecFrameStack(make_atari_env(task.env, task.n_envs, seed=0), 4)
    else:
        kind = "MultiInput" if task.extra in ("dict", "image dict") else "Mlp"
        policy = kind + "Lstm" * (task.algorithm == "RecurrentPPO") + "Policy"
        env = make_vec_env(task.env, task.n_envs, seed=0, wrapper_class=wrap_env, wrapper_kwargs={"extra": task.extra})
    env = VecNormalize(env) if task.extra == "normalize" else env
    model = cls(policy, env, seed=0, device=device, **task.settings, **safe_settings)
    for parameter in model.policy.parameters() if task.extra == "hooks" else ():
        parameter.register_hook(lambda _: None)
    return model


def run_round(library: str, task: Task, model: Any) -> int:
    """Do about ``task.steps`` steps of the task, and return how many it were."""
    if task.extra == "predict":
        observation = model.env.reset()[0]
        for _ in range(task.steps):
            model.predict(observation, deterministic=True)
    elif task.extra == "evaluate":
        evaluate_policy(model, model.env, task.steps // 200)
    else:
        callback = (lambda *_: True) if task.extra == "callback" else None
        if task.extra == "mask" and library == "safe":
            callback = importlib.import_module("sb3_safe").ZeroAdvantageMaskCallback(rtol=0.02)
        before = model.num_timesteps
        return model.learn(task.steps + 100 * (not before), callback, reset_num_timesteps=False).num_timesteps - before
    return task.steps


def main(library: str, suite: str, name: str) -> None:
    warnings.simplefilter("ignore")
    task = SUITES[suite][name]
    if (cls := get_algorithm(library, task.algorithm)) is None:
        raise SystemExit(f"{library} has no {task.algorithm}.")
    model = create_model(cls, task, task.safe_settings if library == "safe" else {})
    for _ in sys.stdin:
        # The threads of the worker before this one are still spinning.
        time.sleep(0.1)
        start = time.perf_counter()
        rate = run_round(library, task, model) / (time.perf_counter() - start)
        print("result", rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
