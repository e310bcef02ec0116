"""Sample masks, which exclude selected steps of a rollout from all minibatches."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_safe.algorithms.base import SafeAlgorithm
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.core.arguments import require_bool, require_number
from sb3_safe.core.episodes import get_stop_reason
from sb3_safe.core.types import Info


class SampleMaskCallback(BaseCallback):
    """Excludes samples from the update. Subclass it, and override :meth:`mask_step`, :meth:`mask_rollout` or both.

    A masked sample enters no loss term, denominator or normalization statistic. Its reward still counts in the
    advantages of the steps before it.

    :param enforce: If ``False``, the rate is logged and no sample is excluded
    :param name: The rate is logged as ``filter/<name>_rate``. By default it is derived from the class name.
    :param verbose: As for ``BaseCallback``
    """

    model: OnPolicyAlgorithm

    def __init__(self, *, enforce: bool = True, name: str | None = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        require_bool("enforce", enforce)
        if not (name is None or isinstance(name, str)):
            raise ValueError(f"name must be a string or None, not {name!r}.")
        self.enforce = enforce
        base_name = re.sub("(Mask)?(Callback)?$", "", type(self).__name__, count=1)
        self.name = name or re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", base_name).lower() or "mask"

    def mask_step(self, info: Info) -> bool:
        """Return whether to mask the step of one env that returned ``info``.

        :param info: That step's info dict
        """
        return False

    def mask_rollout(self, buffer: RolloutBuffer) -> np.ndarray:
        """Return which steps of the finished rollout to mask, as booleans of shape ``(n_steps, n_envs)``.

        :param buffer: The full rollout buffer, with its advantages and returns
        """
        return np.zeros_like(self.flagged)

    def init_callback(self, model: BaseAlgorithm) -> None:
        if not (isinstance(model, SafeAlgorithm) and isinstance(model, OnPolicyAlgorithm)):
            raise TypeError(
                f"{type(model).__name__} does not support {type(self).__name__}. Sample masks need an on-policy class "
                "from sb3_safe: SafePPO, SafeA2C, SafeTRPO, SafeMaskablePPO or SafeRecurrentPPO."
            )
        super().init_callback(model)

    def on_rollout_start(self) -> None:
        self.flagged = np.zeros_like(get_runtime(self.model).rollout.samples.left_out)
        super().on_rollout_start()

    def on_step(self) -> bool:
        self.flagged[self.model.rollout_buffer.pos] = [bool(self.mask_step(info)) for info in self.locals["infos"]]
        return super().on_step()

    def _on_step(self) -> bool:
        return True

    def on_rollout_end(self) -> None:
        super().on_rollout_end()
        mask = np.asarray(self.mask_rollout(self.model.rollout_buffer))
        if mask.shape != self.flagged.shape or mask.dtype != bool:
            raise ValueError(
                f"{type(self).__name__}.mask_rollout must return booleans of shape {self.flagged.shape}, "
                f"which is (n_steps, n_envs), not {mask.dtype} of shape {mask.shape}."
            )
        samples, mask = get_runtime(self.model).rollout.samples, mask | self.flagged
        name = samples.add(self.name, mask, self.enforce)
        for key, steps in ((name, mask), ("total_detected", samples.detected), ("total_enforced", samples.enforced)):
            self.logger.record(f"filter/{key}_rate", samples.compute_rate(steps))


class ZeroAdvantageMaskCallback(SampleMaskCallback):
    """Masks the samples with ``|A| <= atol + rtol * max|A|``, on the rollout's raw advantages.

    :param atol: Absolute tolerance
    :param rtol: Tolerance as a fraction of the largest absolute advantage in the rollout
    :param kwargs: The arguments of :class:`SampleMaskCallback`
    """

    def __init__(self, atol: float = 0.0, rtol: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_number("atol", atol, inclusive=True)
        require_number("rtol", rtol, inclusive=True)
        self.atol, self.rtol = atol, rtol

    def mask_rollout(self, buffer: RolloutBuffer) -> np.ndarray:
        magnitudes = np.abs(buffer.advantages)
        return np.asarray(magnitudes <= self.atol + self.rtol * float(magnitudes.max()))


class OverlongEpisodeMaskCallback(SampleMaskCallback):
    """Masks the steps, within the rollout, of episodes that a length limit ended.

    The limit may be a ``LengthBudget`` or a ``TimeLimit``. Steps from earlier rollouts have been trained on already.
    """

    def mask_step(self, info: Info) -> bool:
        return get_stop_reason(info) == "length"

    def mask_rollout(self, buffer: RolloutBuffer) -> np.ndarray:
        mask = np.zeros_like(self.flagged)
        for last, env in np.argwhere(self.flagged):
            first = np.flatnonzero(buffer.episode_starts[: last + 1, env]).max(initial=0)
            mask[first : last + 1, env] = True
        return mask
