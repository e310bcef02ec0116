"""Env wrappers: an episode length limit, and a check for MuJoCo's instabilities."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sb3_safe.core.arguments import require_callable, require_number
from sb3_safe.core.physics import step_with_physics_check, uses_mujoco
from sb3_safe.core.types import Env, EnvStep, Info


class LengthBudget(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Truncates an episode on the step at which its total length reaches ``max_length``.

    That step keeps its reward. The last ``info`` of an episode has ``stop_reason``: ``"stop"`` for a
    termination, even on a step that is also truncated, and otherwise ``"length"``.

    :param env: The env to wrap
    :param max_length: The maximum total length of an episode
    :param length_fn: ``length_fn(observation, action, info)`` gives the length of one step, such as its tokens
        or its simulated time. By default each step has length 1.
    """

    def __init__(
        self,
        env: Env,
        max_length: float,
        length_fn: Callable[[Any, Any, Info], float] | None = None,
    ) -> None:
        require_number("max_length", max_length, finite=False)
        if length_fn is not None:
            require_callable("length_fn", length_fn)
        gym.utils.RecordConstructorArgs.__init__(self, max_length=max_length, length_fn=length_fn)
        gym.Wrapper.__init__(self, env)
        self.max_length = max_length
        self.length_fn = length_fn
        self.episode_length = 0.0

    def reset(self, **kwargs: Any) -> tuple[Any, Info]:
        self.episode_length = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: object) -> EnvStep:
        observation, reward, terminated, truncated, info = self.env.step(action)
        length = 1.0 if self.length_fn is None else float(self.length_fn(observation, action, info))
        if not 0 <= length < math.inf:
            raise ValueError(f"length_fn must return a finite length of at least 0, not {length}.")
        self.episode_length += length
        # Ten steps of 0.1 sum to slightly less than 1.
        truncated = (
            truncated or self.episode_length >= self.max_length or math.isclose(self.episode_length, self.max_length)
        )
        if terminated or truncated:
            info = {**info, "stop_reason": "stop" if terminated else "length"}
        return observation, reward, terminated, truncated, info


class PhysicsWatch(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Reports MuJoCo's silent internal reset as a ``physics`` fault, for an env in a third-party VecEnv.

    An env in one of the VecEnvs of SB3, Gymnasium or this package is checked without this wrapper.

    :param env: An env whose ``unwrapped.data`` is a ``mujoco.MjData``
    """

    def __init__(self, env: Env) -> None:
        if not uses_mujoco(env):
            raise TypeError(f"PhysicsWatch needs an env whose unwrapped.data is a mujoco.MjData, not {env}.")
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action: object) -> EnvStep:
        return step_with_physics_check(self.unwrapped, self.env.step, action)
