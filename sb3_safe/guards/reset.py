"""Resets one env of a VecEnv while the others continue."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_safe.core.monitors import allow_early_reset
from sb3_safe.core.trees import iterate_leaves, map_leaves


class SingleResetUnsupportedError(Exception):
    """The VecEnv cannot reset one env alone.

    :param may_have_reset_others: Whether it accepted the request, and so may have reset any of its envs
    """

    def __init__(self, may_have_reset_others: bool) -> None:
        self.may_have_reset_others = may_have_reset_others


def reset_single_env(venv: VecEnv, index: int) -> Any:
    """Reset one env and return its observation.

    :param venv: The innermost VecEnv
    :param index: The env
    :raises SingleResetUnsupportedError: If this VecEnv cannot do that
    """
    is_sb3_vec_env = isinstance(venv, (DummyVecEnv, SubprocVecEnv))
    if is_sb3_vec_env or venv.num_envs == 1:
        allow_early_reset(venv, [index])
    if venv.num_envs == 1 and not is_sb3_vec_env:
        return map_leaves(lambda batch: batch[0], venv.reset())
    try:
        results = venv.env_method("reset", indices=[index])
    except Exception as error:
        if is_sb3_vec_env:
            raise
        raise SingleResetUnsupportedError(may_have_reset_others=False) from error
    match results:
        case [(observation, dict() as info)] if is_sb3_vec_env or _has_expected_shapes(observation, venv):
            venv.reset_infos = [info if i == index else old for i, old in enumerate(venv.reset_infos)]
            return observation
    raise SingleResetUnsupportedError(may_have_reset_others=True)


def _has_expected_shapes(observation: Any, venv: VecEnv) -> bool:
    shapes = {label: np.shape(leaf) for label, leaf in iterate_leaves(observation, "")}
    return all(shapes.get(label) == space.shape for label, space in iterate_leaves(venv.observation_space, ""))
