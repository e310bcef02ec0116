"""Guards for the envs that run in this process: the MuJoCo check, and a copy of each episode's last step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_safe.compat.library_code import ImplementationCheck
from sb3_safe.compat.patching import Patches, has_unmodified_methods
from sb3_safe.core.methods import get_bound_function
from sb3_safe.core.physics import step_with_physics_check, uses_mujoco
from sb3_safe.core.types import Env
from sb3_safe.core.values import IMMUTABLE_TYPES
from sb3_safe.guards.reuse import copy_containers, copy_step, deep_copy
from sb3_safe.guards.sub_envs import patch_env_step

_is_sb3_step_wait = ImplementationCheck(DummyVecEnv, "step_wait")


class DummyStepper:
    """Replaces ``DummyVecEnv.step_wait``, which copies an ``info`` only after the reset that may overwrite it.

    SB3's also spends longer in ``deepcopy`` than a small env does in its step.

    :param venv: A VecEnv that :meth:`supports` accepts
    """

    def __init__(self, venv: DummyVecEnv) -> None:
        self.venv = venv
        self._sb3_methods = DummyVecEnv.step_wait, DummyVecEnv._obs_from_buf
        self._envs: list[Env] = []
        self._simulators: list[Env | None] = []

    @staticmethod
    def supports(venv: VecEnv) -> bool:
        """Return whether a VecEnv steps its envs with SB3's own code.

        :param venv: Any VecEnv
        """
        return (
            type(venv) is DummyVecEnv
            and _is_sb3_step_wait(get_bound_function(venv.step_wait, venv))
            and has_unmodified_methods(venv, "step_async", "_obs_from_buf")
        )

    def step_envs(self, step_wait: Callable[[], VecEnvStepReturn]) -> VecEnvStepReturn:
        """Step each env with ``venv.actions``, reset those that are done, and return copies of the results.

        :param step_wait: The VecEnv's own method, which runs instead if the user has replaced it meanwhile
        """
        venv = self.venv
        if (DummyVecEnv.step_wait, DummyVecEnv._obs_from_buf) != self._sb3_methods or "_obs_from_buf" in vars(venv):
            return copy_step(step_wait(), copies_all_infos=True)
        if venv.envs != self._envs:
            self._envs = list(venv.envs)
            self._simulators = [env.unwrapped if uses_mujoco(env) else None for env in self._envs]
        infos = []
        for index, simulator in enumerate(self._simulators):
            env, action = venv.envs[index], venv.actions[index]
            result = env.step(action) if simulator is None else step_with_physics_check(simulator, env.step, action)
            observation, venv.buf_rews[index], terminated, truncated, info = result
            venv.buf_infos[index] = info
            venv.buf_dones[index] = is_done = terminated or truncated
            info["TimeLimit.truncated"] = truncated and not terminated
            if is_done:
                info["terminal_observation"] = observation
                infos.append(deep_copy(info))
                observation, venv.reset_infos[index] = env.reset()
            elif type(info) is dict and IMMUTABLE_TYPES.issuperset(map(type, info.values())):
                infos.append(info.copy())
            else:
                infos.append(deep_copy(info))
            venv._save_obs(index, observation)  # type: ignore[arg-type]
        return self._copy_observations(), venv.buf_rews.copy(), venv.buf_dones.copy(), infos

    def _copy_observations(self) -> Any:
        buffers: dict[Any, np.ndarray] = self.venv.buf_obs
        if None in buffers:
            return buffers[None].copy()
        return self.venv._obs_from_buf() if 0 in buffers else copy_containers(buffers)


def get_local_envs(venv: VecEnv) -> list[Env]:
    """Return the envs of a VecEnv that run in this process.

    :param venv: The innermost VecEnv
    """
    if isinstance(venv, DummyVecEnv):
        return venv.envs
    return venv.local_envs if type(venv).__module__.startswith("sb3_safe.") and hasattr(venv, "local_envs") else []


def patch_local_envs(venv: VecEnv, patches: Patches) -> None:
    """Give the guards of :class:`DummyStepper` to the envs of a VecEnv that steps them with other code.

    :param venv: The innermost VecEnv
    :param patches: Receives the patches
    """
    for env in get_local_envs(venv):
        patch_env_step(env, isinstance(venv, DummyVecEnv), patches)
