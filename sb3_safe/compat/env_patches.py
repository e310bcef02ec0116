"""Patches on the envs of a VecEnv, each of which is applied in the process that holds its env."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.compat.patching import Patches
from sb3_safe.core.env_calls import call_in_envs, has_workers, is_idle
from sb3_safe.core.env_restart import set_restart_hook
from sb3_safe.core.wrappers import Layer

Installer = Callable[[Layer, Patches], None]
# In each process, the patches of each active EnvPatches by its token.
_PATCHES: dict[str, Patches] = {}


class EnvPatches:
    """Keeps patches on each env, also on one that ``SafeSubprocVecEnv`` restarts, until :meth:`undo`.

    :param venv: A VecEnv, with or without wrappers
    """

    def __init__(self, venv: VecEnv) -> None:
        self._venv, self._token, self._is_applied = venv, uuid.uuid4().hex, False

    def apply(self, install: Installer) -> None:
        """Install the patches, unless they are in place or the workers are busy or closed.

        :param install: A picklable function. It is called with the VecEnv, and then with each env.
        """
        if self._is_applied or not is_idle(self._venv):
            return
        self._is_applied, function = True, partial(_install_patches, self._token, install)
        call_in_envs(self._venv, function)
        set_restart_hook(self._venv, self._token, function, [None] * self._venv.num_envs)

    def undo(self) -> None:
        """Revert the patches in this process, and in each worker that is still reachable."""
        if not self._is_applied:
            return
        self._is_applied = False
        _undo_patches(self._token)
        set_restart_hook(self._venv, self._token, None)
        # A dead worker raises whatever its pipe raises, which must not hide the error that ended learn.
        with suppress(Exception):
            if has_workers(self._venv) and is_idle(self._venv):
                call_in_envs(self._venv, partial(_undo_patches, self._token))


def _install_patches(token: str, install: Installer, env: Layer, _hook_argument: None = None) -> None:
    install(env, _PATCHES.setdefault(token, Patches()))


def _undo_patches(token: str, _env: Layer | None = None) -> None:
    _PATCHES.pop(token, Patches()).undo()
