"""The algorithms that learn from a rollout buffer.

Each takes its parent's arguments, and those of :class:`~sb3_safe.algorithms.base.SafeAlgorithm` by keyword.
"""

from __future__ import annotations

import io
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch as th
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import get_device

from sb3_safe.algorithms import devices
from sb3_safe.algorithms.base import KLPenaltyMixin, set_kl_coef
from sb3_safe.algorithms.parallel import ParallelPPO
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.algorithms.storage import SafeStorage
from sb3_safe.checkpoint.archive import File
from sb3_safe.distributed.launch import select_gpu
from sb3_safe.distributed.ranks import Ranks
from sb3_safe.distributed.strategy import Strategy

SelfOnPolicy = TypeVar("SelfOnPolicy", bound="SafeOnPolicy")
SelfPPO = TypeVar("SelfPPO", bound="SafePPO")


class SafeOnPolicy(SafeStorage, OnPolicyAlgorithm):
    """Collects rollouts with our own loop. With ``device="auto"``, keeps a small policy on the CPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if devices.allows_device_choice(type(self)) and devices.get_device_argument(type(self), args, kwargs) == "auto":
            self._auto_device = get_device("auto")
        super().__init__(*args, **kwargs)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        """Fill the rollout buffer as SB3 does, and return False if a callback has stopped the training."""
        with get_runtime(self).get_session() as session:
            collect = partial(session.run_collector, self, super().collect_rollouts)
            return session.collect_rollouts(collect, *args, **kwargs)

    def _setup_model(self) -> None:
        # _auto_device is the device that the model has for lack of a choice. Any other has been assigned since.
        if vars(self).pop("_auto_device", None) == self.device:
            self.device = get_device("auto")
            if self.device == th.device("cuda"):
                devices.prefer_cpu(self, self.fast)
        super()._setup_model()

    @classmethod
    def load(
        cls: type[SelfOnPolicy],
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        *args: Any,
        **kwargs: Any,
    ) -> SelfOnPolicy:
        """Load a zip, and choose the device as the constructor does."""
        if device == "auto" and devices.allows_device_choice(cls):
            # The weights are read onto the CPU, since the GPU may not be used. SB3 assigns the keyword to the model.
            device, kwargs["_auto_device"] = "cpu", th.device("cpu")
        return super().load(path, env, device, *args, **kwargs)


class SafePPO(KLPenaltyMixin, SafeOnPolicy, PPO):
    """SB3's :class:`~stable_baselines3.PPO`, guarded and fast. It takes the same arguments, and these by keyword.

    :param kl_coef: Weight of the analytic KL(rollout policy || current), on top of clipping. By default it is 0,
        and the KL is not computed.
    :param on_fault: ``"recover"`` drops what is invalid and continues. ``"raise"`` stops at the first fault.
    :param ignore_faults: Kinds of fault not to check for, such as ``("observation",)`` or ``("spike",)``
    :param fast: ``False`` keeps SB3's exact floating-point results
    :param distributed: Train one policy on all the ranks that ``torchrun`` has started
    :param rank_timeout: The seconds after which a rank that does not answer is named, and the run ends. By default
        it is the timeout of your own process group, or else torch's.
    """

    distributed = False
    rank_timeout: float | None = None

    def __init__(
        self,
        *args: Any,
        kl_coef: float | None = None,
        distributed: bool = False,
        rank_timeout: float | None = None,
        **kwargs: Any,
    ) -> None:
        set_kl_coef(self, kl_coef)
        self.distributed, self.rank_timeout = distributed, rank_timeout
        if distributed:
            Ranks.join(rank_timeout)
        super().__init__(*args, **kwargs)
        if hasattr(self, "policy") and (parallel := _select_strategy(self)):
            parallel.synchronize_model()

    def _setup_model(self) -> None:
        if self.distributed and self.device == th.device("cuda"):
            select_gpu()
        super()._setup_model()

    @classmethod
    def load(cls: type[SelfPPO], *args: Any, **kwargs: Any) -> SelfPPO:
        """Load a zip. A model that was trained on many ranks opens anywhere, and needs them only for ``learn``."""
        if kwargs.get("distributed"):
            Ranks.join(kwargs.get("rank_timeout"))
            # Before the file is read onto a GPU, which would look like the user's choice of it.
            if get_device(kwargs.get("device", args[2] if len(args) > 2 else "auto")) == th.device("cuda"):
                select_gpu()
        return super().load(*args, **kwargs)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model. Among several ranks, rank 0 alone writes to a path."""
        ranks = Ranks.current if self.distributed and not isinstance(path, io.IOBase) else None
        if ranks is None or ranks.rank == 0:
            super().save(path, exclude, include)
        if ranks is not None and not get_runtime(self).is_running:
            ranks.wait_for_save()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if parallel := _select_strategy(self):
            parallel.seeded = False

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        setup = partial(super()._setup_learn, total_timesteps, callback, reset_num_timesteps, tb_log_name)
        if (parallel := _select_strategy(self)) and get_runtime(self).is_running:
            return parallel.setup_learn(setup, total_timesteps, reset_num_timesteps, progress_bar)
        return setup(progress_bar)


def _select_strategy(model: SafePPO) -> ParallelPPO | None:
    """Give a model the strategy that it asks for, and return that if it is distributed."""
    runtime = get_runtime(model)
    if bool(model.distributed) != isinstance(runtime.strategy, ParallelPPO):
        runtime.set_strategy(ParallelPPO(runtime.model) if model.distributed else Strategy())
    return runtime.strategy if isinstance(runtime.strategy, ParallelPPO) else None


class SafeMaskablePPO(SafeOnPolicy, MaskablePPO):  # type: ignore[misc]
    """sb3-contrib's ``MaskablePPO``, guarded and fast."""


class SafeRecurrentPPO(SafeOnPolicy, RecurrentPPO):
    """sb3-contrib's ``RecurrentPPO``, guarded and fast."""


class SafeA2C(SafeOnPolicy, A2C):
    """SB3's ``A2C``, guarded and fast."""


class SafeTRPO(SafeOnPolicy, TRPO):
    """sb3-contrib's ``TRPO``, guarded and fast."""
