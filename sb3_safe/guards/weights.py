"""Every tensor that training changes, and a snapshot of them to roll back to."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch as th
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_safe.compat import torch_internals
from sb3_safe.core.trees import get_parameters
from sb3_safe.core.values import OVERFLOW_LIMIT, InvalidValue, find_invalid

Named = dict[str, Tensor]
# Adam's state is twice the size of the weights. Above this size it is not copied, and a rollback restarts it.
_MAX_COPIED_STATE_BYTES = 1 << 25
_RESTARTABLE_OPTIMIZERS = (th.optim.Adam, th.optim.AdamW, th.optim.RMSprop)


def _get_float_values(tensor: Tensor) -> Tensor:
    """Return the floating-point numbers in any tensor, as a dense one."""
    if nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return th.empty(0, device="cpu")
    if tensor.layout != th.strided:
        tensor = tensor.detach().to_sparse().coalesce().values()
    return th.view_as_real(tensor) if tensor.is_complex() else tensor


@th.no_grad()
def are_all_below_limit(tensors: Iterable[Tensor]) -> bool:
    """Return, quickly, whether every value of ``tensors`` is certainly below ``OVERFLOW_LIMIT``."""
    # On a GPU, an optimizer's step counters are still on the CPU.
    by_device = defaultdict(list)
    for tensor in tensors:
        is_float32 = (
            type(tensor) in (Tensor, nn.Parameter) and tensor.dtype is th.float32 and tensor.layout is th.strided
        )
        by_device[tensor.device].append(tensor if is_float32 else _get_float_values(tensor).to(tensor.device))
    return all(
        float(th.stack(torch_internals.foreach_norm(group)).sum()) < OVERFLOW_LIMIT for group in by_device.values()
    )


def find_invalid_tensor(named: Mapping[str, Tensor], limit: float = math.inf) -> InvalidValue | None:
    """Find the first value among the tensors in ``named`` that is NaN, or at least ``limit`` in absolute value."""
    if are_all_below_limit(named.values()):
        return None
    arrays = ((label, _get_float_values(tensor).detach().cpu().double().numpy()) for label, tensor in named.items())
    return next(filter(None, (find_invalid("weights", array, label, limit) for label, array in arrays)), None)


def find_non_finite_tensor_names(policy: nn.Module) -> frozenset[str]:
    """Name the buffers of a new policy that are not finite, and its weights that hold minus infinity, as masks do."""
    buffers = policy.named_buffers("policy", remove_duplicate=False)
    names = {name for name, buffer in buffers if not _get_float_values(buffer).isfinite().all()}
    if not are_all_below_limit(policy.parameters()):
        parameters = policy.named_parameters("policy", remove_duplicate=False)
        names |= {name for name, parameter in parameters if _get_float_values(parameter).isneginf().any()}
    return frozenset(names)


class Weights:
    """Looks the tensors up each time, since the user may add, prune or replace them at any moment.

    :param get_torch_objects: Returns the model's modules, optimizers and other tensors by name
    :ivar exempt: Names of tensors that were not finite in the new policy, such as masks
    :ivar timestep: When the snapshot was taken
    """

    def __init__(self, get_torch_objects: Callable[[], dict[str, object]]) -> None:
        self._get_torch_objects = get_torch_objects
        self.exempt: frozenset[str] = frozenset()
        self.timestep = 0
        self.free_snapshot()

    def free_snapshot(self) -> None:
        """Free the snapshot."""
        self._buffer_names: list[str] = []
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._states: list[tuple[Optimizer, dict[Tensor, dict[str, object]]]] = []

    def get_optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizers by name."""
        return {
            name: torch_object
            for name, torch_object in self._get_torch_objects().items()
            if isinstance(torch_object, Optimizer)
        }

    def get_tensors(self) -> tuple[Named, Named, Named]:
        """Return the weights, the buffers and the optimizers' state, each in an order that all ranks share."""
        parameters: Named = {}
        buffers: Named = {}
        torch_objects = self._get_torch_objects()
        for name, torch_object in torch_objects.items():
            if isinstance(torch_object, nn.Module):
                parameters.update(torch_object.named_parameters(name))
                buffers.update(item for item in torch_object.named_buffers(name) if item[0] not in self.exempt)
            elif isinstance(torch_object, Tensor):
                parameters[name] = torch_object
        names, state = {tensor: name for name, tensor in parameters.items()}, {}
        for name, optimizer in torch_objects.items():
            for index, parameter in enumerate(get_parameters(optimizer) if isinstance(optimizer, Optimizer) else ()):
                label = names.get(parameter) or f"parameter {index} of {name}"
                parameters[label] = parameter
                for key, value in optimizer.state.get(parameter, {}).items():  # type: ignore[attr-defined]
                    if isinstance(value, Tensor):
                        state[f"{name}'s {key} for {label}"] = value
        return parameters, buffers, state

    def mask_large_constants(self, parameters: Named) -> Named:
        """Return weights with zeros for values that were as large in the snapshot, such as a masking bias.

        :param parameters: The weights by name
        """
        copies = dict(zip(self._originals, self._copies, strict=False))
        masked = dict(parameters)
        for name, tensor in parameters.items():
            if (copy := copies.get(tensor)) is not None and _get_layout(copy) == _get_layout(tensor):
                masked[name] = tensor.detach().masked_fill(
                    (copy.abs() >= OVERFLOW_LIMIT) & (tensor.abs() <= 2 * copy.abs()), 0
                )
        return masked

    def get_name(self, parameter: Tensor | None) -> str:
        """Return a weight's name."""
        return next((name for name, each in self.get_tensors()[0].items() if each is parameter), "a parameter")

    @th.no_grad()
    def take_snapshot(self, timestep: int, tensors: tuple[Named, Named, Named] | None = None) -> None:
        """Copy everything, into the last snapshot's memory where it fits.

        :param tensors: What :meth:`get_tensors` has just given
        """
        parameters, buffers, state = (_filter_copyable(named) for named in tensors or self.get_tensors())
        self.timestep, self._buffer_names = timestep, list(buffers)
        optimizers = self.get_optimizers().values()
        is_large = sum(tensor.nbytes for tensor in state.values()) > _MAX_COPIED_STATE_BYTES
        if is_large and all(type(optimizer) in _RESTARTABLE_OPTIMIZERS for optimizer in optimizers):
            state, self._states = {}, [(optimizer, {}) for optimizer in optimizers]
        else:
            self._states = [
                (optimizer, {parameter: dict(entries) for parameter, entries in optimizer.state.items()})
                for optimizer in optimizers
            ]
        self._originals = [*buffers.values(), *parameters.values(), *state.values()]
        if self._copies and list(map(_get_layout, self._originals)) == list(map(_get_layout, self._copies)):
            torch_internals.foreach_copy(self._copies, self._originals)
        else:
            self._copies.clear()
            self._copies += [tensor.clone() for tensor in self._originals]

    def restore(self, only_buffers: bool = False) -> None:
        """Restore the snapshot in place, or with ``only_buffers`` just the modules' buffers."""
        # A module may update a buffer by replacing it.
        buffers, count = self.get_tensors()[1], len(self._buffer_names)
        targets = [buffers.get(name, old) for name, old in zip(self._buffer_names, self._originals, strict=False)]
        for target, copy in zip(
            targets + ([] if only_buffers else self._originals[count:]), self._copies, strict=False
        ):
            if target.shape == copy.shape:
                target.data.copy_(copy)
        for optimizer, states in () if only_buffers else self._states:
            optimizer.state.clear()
            optimizer.state.update({parameter: dict(state) for parameter, state in states.items()})


def _filter_copyable(named: Named) -> Named:
    return {name: each for name, each in named.items() if not nn.parameter.is_lazy(each) and each.layout is th.strided}


def _get_layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
