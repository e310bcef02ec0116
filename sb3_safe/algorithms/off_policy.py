"""The algorithms that learn from a replay buffer.

Each takes its parent's arguments, and those of :class:`~sb3_safe.algorithms.base.SafeAlgorithm` by keyword.
"""

from __future__ import annotations

import pickle
from time import perf_counter
from typing import Any

import numpy as np
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_safe.algorithms.base import KLPenaltyMixin, set_kl_coef
from sb3_safe.algorithms.replay_buffers import ReplayBufferMixin
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.algorithms.storage import SafeStorage
from sb3_safe.checkpoint.archive import File
from sb3_safe.checkpoint.atomic import open_destination
from sb3_safe.compat.patching import suspend_patches


class SafeOffPolicy(ReplayBufferMixin, SafeStorage, OffPolicyAlgorithm):
    """Keeps dropped steps out of the replay buffer, and saves and loads that buffer as carefully as a model."""

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect steps with SB3's loop, which calls the next two methods."""
        with get_runtime(self).get_session() as session:
            return session.collect_rollouts(super().collect_rollouts, *args, **kwargs)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        runtime, start_time = get_runtime(self), perf_counter()
        if runtime.env_guard:
            # A new step begins. Any step that is still marked as dropped was taken by a callback.
            runtime.env_guard.outermost.pop_dropped_mask()
        actions = super()._sample_action(*args, **kwargs)
        runtime.stopwatch.seconds["acting"] += perf_counter() - start_time
        return actions

    def _store_transition(self, replay_buffer: ReplayBuffer, *args: Any, **kwargs: Any) -> None:
        runtime, store = get_runtime(self), super()._store_transition
        if runtime.session is None or runtime.env_guard is None:
            return store(replay_buffer, *args, **kwargs)
        return runtime.replay.store_transition(store, runtime.env_guard.outermost, replay_buffer, *args, **kwargs)

    def save_replay_buffer(self, path: File) -> None:
        """Save as SB3 does, except that an earlier file stays intact until the new one is on the disk."""
        overwrite = "pkl" not in get_runtime(self).unrestored
        with open_destination(path, "pkl", overwrite) as file, suspend_patches(self.replay_buffer):
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer as SB3 does, unless it holds an invalid value. The model then keeps the one it had."""
        previous = getattr(self, "replay_buffer", None)
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            get_runtime(self).replay.check(self.replay_buffer, again=True)
        except Exception as error:
            self.replay_buffer = previous
            if isinstance(error, (EOFError, pickle.UnpicklingError)):
                raise ValueError(f"{path} is empty, cut short or no replay buffer ({error}).") from error
            raise


class SafeSAC(KLPenaltyMixin, SafeOffPolicy, SAC):
    """SB3's :class:`~stable_baselines3.SAC`, guarded and fast. It takes the same arguments, and these by keyword.

    :param kl_coef: Weight of the analytic KL(average actor || actor), where the average follows the actor at the
        rate ``tau``. By default it is 0, and there is no average.
    :param on_fault: ``"recover"`` drops what is invalid and continues. ``"raise"`` stops at the first fault.
    :param ignore_faults: Kinds of fault not to check for, such as ``("observation",)`` or ``("spike",)``
    :param fast: ``False`` keeps SB3's exact floating-point results
    """

    def __init__(self, *args: Any, kl_coef: float | None = None, **kwargs: Any) -> None:
        set_kl_coef(self, kl_coef)
        super().__init__(*args, **kwargs)


class SafeTD3(SafeOffPolicy, TD3):
    """SB3's ``TD3``, guarded and fast."""


class SafeDDPG(SafeTD3, DDPG):
    """SB3's ``DDPG``, guarded and fast."""


class SafeDQN(SafeOffPolicy, DQN):
    """SB3's ``DQN``, guarded and fast."""


class SafeTQC(SafeOffPolicy, TQC):
    """sb3-contrib's ``TQC``, guarded and fast."""


class SafeCrossQ(SafeOffPolicy, CrossQ):
    """sb3-contrib's ``CrossQ``, guarded and fast."""


class SafeQRDQN(SafeOffPolicy, QRDQN):
    """sb3-contrib's ``QRDQN``, guarded and fast."""
