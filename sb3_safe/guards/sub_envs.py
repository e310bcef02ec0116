"""The guard on the ``step`` of one env, for a VecEnv that does not step its envs with this package's code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from sb3_safe.compat.patching import Patches
from sb3_safe.core.physics import step_with_physics_check, uses_mujoco
from sb3_safe.core.types import Env, EnvStep
from sb3_safe.guards.reuse import copy_containers


def patch_env_step(env: Env, copies_last_step: bool, patches: Patches) -> None:
    """Check each step for MuJoCo's internal reset, and copy the last step of each episode.

    :param env: The outermost wrapper
    :param copies_last_step: Whether the VecEnv is one of SB3's, which reset an env before they copy that step
    :param patches: Receives the patch, if one is needed
    """
    simulator = env.unwrapped if uses_mujoco(env) else None
    if copies_last_step or simulator is not None:
        patches.wrap(env, "step", partial(_step_env, simulator, copies_last_step))


def _step_env(
    simulator: Env | None, copies_last_step: bool, step: Callable[..., EnvStep], *args: object, **kwargs: object
) -> EnvStep:
    result = step(*args, **kwargs) if simulator is None else step_with_physics_check(simulator, step, *args, **kwargs)
    observation, _, terminated, truncated, info = result
    if not (copies_last_step and (terminated or truncated)):
        return result
    # SB3 would write this key into the env's own dict, and remove_stale_ending depends on it.
    info["terminal_observation"] = observation
    return copy_containers(result)
