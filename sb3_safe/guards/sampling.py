"""Which samples of a rollout the update sees, and their division into minibatches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_safe.compat.patching import Patches

T = TypeVar("T")
# It gets the buffer's own ``_get_samples``, followed by the arguments of that method.
Sampler = Callable[..., Any]


class SampleFilter:
    """The steps of the current rollout that faults and masks remove. Arrays are ``(n_steps, n_envs)``.

    :param n_steps: The length of the rollout
    :param n_envs: The number of envs
    :ivar left_out: Steps that the env validator has dropped
    :ivar detected: Steps that any mask has flagged
    :ivar enforced: Steps that any enforcing mask has flagged
    """

    def __init__(self, n_steps: int, n_envs: int) -> None:
        self.left_out, self.detected, self.enforced = np.zeros((3, n_steps, n_envs), dtype=bool)
        self._names: list[str] = []

    def add(self, name: str, mask: np.ndarray, enforce: bool) -> str:
        """Add one mask to the union, and return its name, numbered if another mask has it too.

        :param name: The name of the mask
        :param mask: The steps that it flags
        :param enforce: Whether to remove them from the update
        """
        self.detected |= mask
        if enforce:
            self.enforced |= mask
        self._names.append(name)
        return name if (count := self._names.count(name)) == 1 else f"{name}_{count}"

    def compute_rate(self, mask: np.ndarray) -> float | None:
        """Return the share of the valid steps that a mask flags, or None if no step is valid.

        :param mask: The flagged steps
        """
        flags = mask[~self.left_out]
        return float(flags.mean()) if flags.size else None

    def keeps_all_samples(self) -> bool:
        """Return whether every sample remains."""
        return not (np.count_nonzero(self.left_out) or np.count_nonzero(self.enforced))

    def get_kept_mask(self) -> np.ndarray | None:
        """Return which samples remain, in the order of a flattened buffer, or None if all do."""
        return None if self.keeps_all_samples() else ~(self.left_out | self.enforced).T.ravel()


def _iterate_with_sampler(
    buffer: RolloutBuffer, batches: Iterator[T], get_samples: Callable[..., object]
) -> Iterator[T]:
    """Yield the batches of ``buffer.get``, with ``_get_samples`` patched only while each is being drawn."""
    with Patches() as patches:
        while True:
            if not patches.reapply():
                patches.wrap(buffer, "_get_samples", get_samples)
            batch = next(batches, None)
            patches.suspend()
            if batch is None:
                return
            yield batch


def draw_sample_order(buffer: RolloutBuffer, get: Callable[..., Iterator[object]]) -> np.ndarray | None:
    """Return the order in which a buffer visits its samples in one epoch, or None if it gathers them by itself.

    :param buffer: A full rollout buffer
    :param get: Its ``get`` method
    """
    orders: list[np.ndarray] = []

    def record_indices(get_samples: Callable[..., T], batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> T:
        orders.append(batch_inds)
        # The batch is discarded, so it need not be complete.
        return get_samples(batch_inds[:2], *args, **kwargs)

    for _ in _iterate_with_sampler(buffer, iter(get(buffer.buffer_size * buffer.n_envs)), record_indices):
        pass
    return np.concatenate(orders) if orders else None


def iterate_kept_minibatches(
    buffer: RolloutBuffer,
    get: Callable[..., Iterator[T]],
    kept: np.ndarray | None,
    batch_size: int | None = None,
    sampler: Sampler | None = None,
) -> Iterator[tuple[T, np.ndarray]]:
    """Yield the minibatches of ``get(batch_size)``, made of kept samples alone, each with its samples' indices.

    :param buffer: A full rollout buffer
    :param get: Its ``get`` method
    :param kept: A result of :meth:`SampleFilter.get_kept_mask`
    :param batch_size: The size of a minibatch, or None for one batch of all samples
    :param sampler: A faster way to gather a minibatch
    """
    order, offset, indices = None, 0, np.arange(0)
    if kept is not None:
        if (order := draw_sample_order(buffer, get)) is None:
            raise TypeError(f"Samples cannot be masked in a {type(buffer).__name__}: get() never calls _get_samples().")
        order = order[kept[order]]

    def get_kept_samples(get_samples: Callable[..., T], batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> T:
        nonlocal offset, indices
        indices = batch_inds if order is None else order[offset : offset + len(batch_inds)]
        offset += len(batch_inds)
        if kept is not None and hasattr(buffer, "hidden_states_pi"):
            # A recurrent buffer starts a sequence, from the stored state, wherever env_change is set.
            env_change = args[0] if args else kwargs.pop("env_change")
            args = (np.maximum(env_change, np.roll(~kept, 1).reshape(env_change.shape)), *args[1:])
        return sampler(get_samples, indices, *args, **kwargs) if sampler else get_samples(indices, *args, **kwargs)

    if not hasattr(buffer, "_get_samples"):
        yield from ((batch, indices) for batch in get(batch_size))
    elif order is None or len(order):
        for batch in _iterate_with_sampler(buffer, iter(get(batch_size)), get_kept_samples):
            yield batch, indices
            if order is not None and offset >= len(order):
                return
