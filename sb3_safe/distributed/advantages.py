"""The public advantage normalization, in one process or over all ranks."""

from __future__ import annotations

import torch as th
from torch import Tensor

from sb3_safe.core.arguments import require_bool, require_number
from sb3_safe.core.health import NumericalError
from sb3_safe.distributed.ranks import Ranks
from sb3_safe.distributed.statistics import standardize_across_ranks
from sb3_safe.functional.advantages import standardize_advantages


def normalize_advantages(
    advantages: Tensor, *, eps: float = 1e-8, min_std: float = 0.0, distributed: bool = False
) -> Tensor:
    """Return ``(advantages - mean) / (max(std, min_std) + eps)``.

    Constant input gives zeros. A single element has no std and is returned as it is, as in SB3's PPO.

    :param advantages: A tensor of any shape
    :param eps: Added to the std
    :param min_std: A lower bound for the std, so that nearly equal advantages are not amplified to unit variance
    :param distributed: Take the mean and std over all ranks, each of which must make this call
    :raises NumericalError: If the mean or std is not finite. Every rank then raises, and names the cause.
    """
    require_number("eps", eps, inclusive=True)
    require_number("min_std", min_std, inclusive=True)
    require_bool("distributed", distributed)
    if distributed:
        return standardize_across_ranks(Ranks.join(), [advantages], eps, min_std)[0]
    is_invalid = ~advantages.isfinite()
    if is_invalid.any():
        index = is_invalid.nonzero()[0].tolist()
        raise NumericalError(
            f"The advantages have no finite mean and std: advantages{index} is {advantages[tuple(index)].item()} "
            f"({int(is_invalid.sum())} of {is_invalid.numel()} are not finite). "
            "Check the rewards and values that they came from."
        )
    promoted = advantages.to(th.promote_types(advantages.dtype, th.float32))
    result = standardize_advantages(promoted, eps, min_std)
    return result.to(advantages.dtype) if advantages.is_floating_point() else result
