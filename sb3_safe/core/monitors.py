"""Access to the ``Monitor`` wrappers of the envs in a VecEnv."""

from __future__ import annotations

from collections.abc import Iterable

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.core.env_calls import call_in_selected_envs, is_idle
from sb3_safe.core.types import Env
from sb3_safe.core.wrappers import iterate_layers


def get_monitors(env: Env) -> list[Monitor]:
    """Return each ``Monitor`` among an env's wrappers.

    :param env: The outermost wrapper
    """
    return [layer for layer in iterate_layers(env) if isinstance(layer, Monitor)]


def allow_early_reset(venv: VecEnv, indices: Iterable[int]) -> None:
    """Set ``needs_reset`` on each ``Monitor`` with ``allow_early_resets=False``, whose ``reset`` would otherwise raise.

    Other monitors are not changed, because Atari's wrappers may call ``step`` in place of ``reset``.

    :param venv: The innermost VecEnv
    :param indices: The envs. They must be reset before their next step.
    """
    if is_idle(venv):
        call_in_selected_envs(venv, _end_monitored_episode, indices)


def _end_monitored_episode(env: Env) -> None:
    for monitor in get_monitors(env):
        monitor.needs_reset |= not monitor.allow_early_resets
