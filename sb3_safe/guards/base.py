"""The interface of a guard, and the objects that it may patch."""

from __future__ import annotations

from typing import NamedTuple

from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_safe.compat.patching import Patches


class TrainingContext(NamedTuple):
    """The objects that a training session works with. Those that do not exist yet are None."""

    policy: BasePolicy
    env: VecEnv | None
    buffer: BaseBuffer | None
    logger: Logger | None
    callback: BaseCallback | None


class Guard:
    """Checks one point at which a fault can enter. The training session calls these methods."""

    def attach(self, context: TrainingContext, patches: Patches) -> None:
        """Patch the context's objects. This is repeated whenever the user has replaced one of them, or a patch.

        :param context: The objects
        :param patches: Receives the patches
        """

    def before_train(self) -> bool:
        """Return whether the update should run."""
        return True

    def after_train(self) -> None:
        """Check the results of the update."""
