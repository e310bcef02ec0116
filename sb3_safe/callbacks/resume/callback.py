"""The callback that lets a rerun of a script continue from its last checkpoint."""

from __future__ import annotations

import os
from numbers import Integral
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_safe.algorithms.base import SafeAlgorithm
from sb3_safe.algorithms.runtime import Runtime
from sb3_safe.callbacks.resume.call import ResumableCall
from sb3_safe.core.arguments import require_number, require_positive_integer


class AutoResumeCallback(BaseCallback):
    """Checkpoints the whole run, and makes ``learn`` continue from the newest intact checkpoint to its original total.

    It also saves on a terminating signal and on an exception. It restores the plain attributes that callbacks changed
    during training, and the state of each callback, env or wrapper that has ``state_dict`` and ``load_state_dict``.

    :param folder: The directory for the checkpoints of this run, and of no other
    :param save_freq: Timesteps between checkpoints. Each is written at the start of a rollout.
    :param keep: How many checkpoints to keep
    :param keep_calls_mb: If the script calls ``learn`` several times, the MiB that the finished calls' models may take
    :param run_id: Identifies the run, in place of a comparison of its seed, initial weights and settings
    :param save_interval_seconds: The wall-clock time after which the next rollout starts with a checkpoint
    :param verbose: As in every SB3 callback
    """

    model: SafeAlgorithm

    def __init__(
        self,
        folder: str | os.PathLike[str],
        save_freq: float | None = None,
        *,
        keep: int = 3,
        keep_calls_mb: float = 1024,
        run_id: str | int | None = None,
        save_interval_seconds: float | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        if not isinstance(folder, (str, os.PathLike)) or "://" in str(folder):
            raise ValueError(f"folder must be the path of a local or mounted directory, not {folder!r}.")
        if save_freq is None and save_interval_seconds is None:
            raise ValueError("AutoResumeCallback needs save_freq, save_interval_seconds or both.")
        if save_freq is not None:
            require_number("save_freq", save_freq, 1, inclusive=True, finite=False)
        if save_interval_seconds is not None:
            require_number("save_interval_seconds", save_interval_seconds, finite=False)
        require_positive_integer("keep", keep)
        require_number("keep_calls_mb", keep_calls_mb, inclusive=True, finite=False)
        if isinstance(run_id, bool) or not isinstance(run_id, (str, Integral, type(None))) or run_id == "":
            raise ValueError(f"run_id must be a non-empty string or an integer, not {run_id!r}.")
        self.folder = Path(folder).resolve()
        self.save_freq, self.save_interval_seconds = save_freq, save_interval_seconds
        self.keep, self.keep_calls_mb = keep, keep_calls_mb
        self.run_id = None if run_id is None else str(run_id)

    def _init_callback(self) -> None:
        if not isinstance(self.model, SafeAlgorithm):
            raise TypeError(f"AutoResumeCallback needs a class from sb3_safe, not {type(self.model).__name__}.")

    def join_run(self, runtime: Runtime, root: BaseCallback, total: int, reset_num_timesteps: bool) -> int:
        """Restore the run. The model calls this before any callback starts.

        :param root: The callback that contains all others
        :param total: The timestep at which ``learn`` would end without a checkpoint
        :return: The timestep at which it has to end
        """
        self._call = ResumableCall(self, runtime, root)
        runtime.on_exit(self._close_call)
        return self._call.open(total, reset_num_timesteps)

    def _close_call(self, error: BaseException | None) -> None:
        vars(self).pop("_call").close(error)

    def _on_step(self) -> bool:
        self._call.on_step()
        return True
