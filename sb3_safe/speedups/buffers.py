"""Faster forms of two computations on a rollout buffer. They give the same bits as SB3's."""

from __future__ import annotations

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor

from sb3_safe.compat.library_code import ImplementationCheck
from sb3_safe.core.methods import get_bound_function

_is_sb3_estimator = ImplementationCheck(RolloutBuffer, "compute_returns_and_advantage")


def compute_explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """Return ``1 - Var[returns - values] / Var[returns]``, in the steps of ``np.var`` and without its checks.

    :param values: The critic's predictions
    :param returns: Their targets
    """
    count = np.float32(len(returns))
    total, residual = (np.square(each - each.sum() / count).sum() / count for each in (returns, returns - values))
    return float(1 - residual / total) if total else np.nan


def compute_returns_and_advantage(buffer: RolloutBuffer, last_values: Tensor, dones: np.ndarray) -> None:
    """Call the buffer's method of this name or, if that is SB3's, vectorize all but its sum over later steps.

    :param buffer: A full rollout buffer
    :param last_values: The values of the observations that follow the rollout
    :param dones: Which envs were done in the last step
    """
    compute = buffer.compute_returns_and_advantage
    if not _is_sb3_estimator(get_bound_function(compute, buffer)) or not _has_float32_inputs(buffer, last_values):
        return compute(last_values=last_values, dones=dones)
    continues = 1.0 - np.concatenate([buffer.episode_starts[1:], dones.reshape(1, -1)], dtype=np.float32)
    next_values = np.concatenate([buffer.values[1:], last_values.numpy(force=True).reshape(1, -1)])
    deltas = buffer.rewards + buffer.gamma * next_values * continues - buffer.values
    decays = buffer.gamma * buffer.gae_lambda * continues
    # NumPy's scalars are several times faster than its arrays of one element.
    rows = (each[::-1, 0] if buffer.n_envs == 1 else each[::-1] for each in (deltas, decays))
    advantage = np.float32(0)
    reversed_advantages = [advantage := delta + decay * advantage for delta, decay in zip(*rows, strict=True)]
    buffer.advantages[::-1] = np.array(reversed_advantages).reshape(deltas.shape)
    buffer.returns = buffer.advantages + buffer.values


def _has_float32_inputs(buffer: RolloutBuffer, last_values: Tensor) -> bool:
    return (
        buffer.rewards.dtype == buffer.values.dtype == buffer.episode_starts.dtype == np.float32
        and last_values.dtype is th.float32
        and {type(buffer.gamma), type(buffer.gae_lambda)} <= {int, float}
    )
