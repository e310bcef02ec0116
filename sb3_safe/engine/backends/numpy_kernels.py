"""torch's operations as NumPy calls on the same memory, which on small arrays cost a fraction as much.

A lowering takes the result's tensor and then the operation's own arguments. It returns the kernels to run on each
launch, or raises ``Unsupported``, and then torch runs the operation itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from numpy.typing import DTypeLike
from torch import Tensor

from sb3_safe.engine.graph import Kernel

Kernels = list[Kernel]
Operand = Tensor | float
Dims = Sequence[int] | None

# Up to these sizes NumPy is faster, and its BLAS starts no threads.
SMALL_ARRAY = 10_000
SMALL_PRODUCT = 64**3
_SMALL_TRANSCENDENTAL = 1 << 17
_DTYPES = (th.float32, th.float64, th.int64, th.bool, th.uint8)
_MEAN_REDUCTION = 1


class Unsupported(Exception):
    """NumPy is not the faster or not the right way to run these arguments."""


def _require(*conditions: object) -> None:
    if not all(conditions):
        raise Unsupported


def _as_array(value: Operand, dtype: DTypeLike | None = None, limit: int = SMALL_ARRAY) -> np.ndarray:
    if not isinstance(value, Tensor):
        with np.errstate(over="ignore"):
            return np.array(value, dtype)
    _require(0 < value.numel() <= limit, value.dtype in _DTYPES)
    return value.numpy()


def _get_operands(*values: Operand, limit: int = SMALL_ARRAY) -> list[np.ndarray]:
    """Return arrays of one dtype, for which NumPy's and torch's rules of promotion cannot differ."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    _require(len({tensor.dtype for tensor in tensors}) == 1)
    dtype = _as_array(tensors[0], limit=limit).dtype
    _require(dtype.kind == "f" or all(isinstance(value, Tensor) or np.can_cast(type(value), dtype) for value in values))
    return [_as_array(value, dtype, limit) for value in values]


def _flatten(tensor: Tensor) -> Tensor:
    _require(tensor.is_contiguous())
    return tensor.view(-1)


def _get_scalar_view(tensor: Tensor) -> Any:
    """A single number is read and written more cheaply through a memoryview than by any array call."""
    _require(tensor.numel() == 1, tensor.dtype == th.float32)
    return _as_array(tensor).reshape(1).data


def _lower_ufunc(ufunc: np.ufunc, result: Tensor, *values: Operand, out: None = None, alpha: float = 1) -> Kernels:
    limit = _SMALL_TRANSCENDENTAL if ufunc in (np.tanh, np.exp, np.log) else SMALL_ARRAY
    operands, target = _get_operands(*values, limit=limit), _as_array(result, limit=limit)
    _require(len(operands) == ufunc.nin, target.dtype in (operands[0].dtype, np.bool_))
    if all(array.flags.c_contiguous and array.size in (1, target.size) for array in (target, *operands)):
        # One dimension takes NumPy's short path.
        target, *operands = (array.reshape(-1 if array.size == target.size else ()) for array in (target, *operands))
    kernels: Kernels = []
    if alpha != 1:
        _require(target.dtype.kind == "f")
        scaled = np.empty_like(operands[1])
        kernels.append(partial(np.multiply, operands[1], np.array(alpha, scaled.dtype), scaled))
        operands[1] = scaled
    if ufunc in (np.maximum, np.minimum, np.fmin):
        # These are vectorized only between arrays, and take ``out`` only by name.
        operands = [
            array if isinstance(value, Tensor) else np.full(target.shape, array)
            for array, value in zip(operands, values, strict=True)
        ]
        return [partial(ufunc, *operands, out=target)]
    return [*kernels, partial(ufunc, *operands, target)]


def _lower_copy(result: Tensor, source: Operand, **_: object) -> Kernels:
    target = _as_array(result)
    return [partial(target.__setitem__, ..., _as_array(source, target.dtype))]


def _lower_mm(result: Tensor, left: Tensor, right: Tensor) -> Kernels:
    _require(left.numel() * right.shape[1] <= SMALL_PRODUCT, result.is_contiguous())
    first, second, target = (_as_array(tensor, limit=SMALL_PRODUCT) for tensor in (left, right, result))
    return [partial(first.dot, second, target)]


def _lower_addmm(result: Tensor, bias: Tensor, left: Tensor, right: Tensor) -> Kernels:
    _require(result.data_ptr() != bias.data_ptr())
    return _lower_mm(result, left, right) + _lower_ufunc(np.add, result, result, bias)


def _lower_reduce(ufunc: np.ufunc, result: Tensor, tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Kernels:
    source, target = _get_operands(tensor, result)
    return [partial(ufunc.reduce, source, tuple(dims) if dims else None, None, target, keepdim)]  # type: ignore[call-arg]


def _lower_extreme(
    ufunc: np.ufunc, method: str, result: Any, tensor: Tensor, dim: int | None = None, keepdim: bool = False
) -> Kernels:
    if dim is None:
        return _lower_reduce(ufunc, result, tensor)
    values, indices = result
    _require(tensor.dim() > 0)
    kernels = [] if indices is None else _lower_arg(method, indices, tensor, dim, keepdim)
    if values is not None and tensor.shape[dim] == 2:
        # NumPy is slow along a short last axis.
        return kernels + _lower_ufunc(ufunc, values if keepdim else values.unsqueeze(dim), *tensor.split(1, dim))
    return kernels + ([] if values is None else _lower_reduce(ufunc, values, tensor, [dim], keepdim))


def _lower_sort(result: list[Tensor], tensor: Tensor, dim: int = -1) -> Kernels:
    """NumPy's is vectorized, and ten times as quick at any size."""
    values, indices = result
    _require(indices is None, tensor.dim() > 0)
    target = _as_array(values, limit=values.numel())
    return [partial(values.copy_, tensor), partial(target.sort, dim)]


def _lower_arg(method: str, result: Tensor, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Kernels:
    target = _as_array(result.squeeze(dim) if keepdim and dim is not None else result)
    _require(dim is not None or not keepdim)
    return [partial(getattr(_as_array(tensor), method), dim, target)]


def _lower_sum(
    result: Tensor, tensor: Tensor, dims: Dims = None, keepdim: bool = False, *, weight: float = 1.0
) -> Kernels:
    """A product with a constant vector is several times faster than NumPy's reduction."""
    source, target = _get_operands(_flatten(tensor), _flatten(result))
    _require(source.dtype.kind == "f")
    if target.size == 1:
        return [partial(source.dot, np.full_like(source, weight), target.reshape(()))]
    if dims is None or len(dims) != 1:
        raise Unsupported
    if tensor.dim() > 2:
        _require(dims[0] % tensor.dim() == tensor.dim() - 2)
        weights = np.full(tensor.shape[-2], weight, source.dtype)
        return [partial(np.matmul, weights, _as_array(tensor), target.reshape(*tensor.shape[:-2], -1))]
    rows = source.reshape(tensor.shape).T if dims[0] % 2 == 0 else source.reshape(tensor.shape)
    return [partial(rows.dot, np.full(rows.shape[1], weight, source.dtype), target)]


def _lower_mean(result: Tensor, tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Kernels:
    return _lower_sum(result, tensor, dims, keepdim, weight=result.numel() / max(tensor.numel(), 1))


def _lower_mean_square(result: Tensor, left: Tensor, right: Tensor, count: float) -> Kernels:
    _require(count > 0, result.numel() == 1, right.numel() == 1 or right.shape == left.shape)
    difference = th.empty(left.shape, dtype=left.dtype)
    flat, target = _get_operands(difference.view(-1), result.view(()))
    kernels = _lower_ufunc(np.subtract, difference, left, right)
    return [*kernels, partial(flat.dot, flat, target), *_lower_ufunc(np.divide, result, result, float(count))]


def _lower_mse_loss(result: Tensor, left: Tensor, right: Tensor, reduction: int = _MEAN_REDUCTION) -> Kernels:
    _require(reduction == _MEAN_REDUCTION)
    return _lower_mean_square(result, left, right, left.numel())


def _lower_mse_loss_backward(result: Tensor, gradient: Tensor, left: Tensor, right: Tensor, reduction: int) -> Kernels:
    _require(reduction == _MEAN_REDUCTION)
    kernels = _lower_ufunc(np.subtract, result, left, right) + _lower_ufunc(
        np.multiply, result, result, 2 / left.numel()
    )
    return kernels + _lower_ufunc(np.multiply, result, result, gradient)


def _lower_huber_slope(
    result: Tensor, left: Tensor, right: Tensor, reduction: int, beta: float
) -> tuple[Tensor, Kernels]:
    """Put ``c = clip(u, -1, 1)`` into the result, and return ``u = left - right`` too."""
    _require(reduction == _MEAN_REDUCTION, beta == 1, left.shape == right.shape)
    errors = th.empty_like(result)
    return errors, _lower_ufunc(np.subtract, errors, left, right) + _lower_clamp(result, errors, -1, 1)


def _lower_smooth_l1_loss(
    result: Tensor, left: Tensor, right: Tensor, reduction: int = 1, beta: float = 1.0
) -> Kernels:
    slopes = left.new_empty(left.shape)
    errors, kernels = _lower_huber_slope(slopes, left, right, reduction, beta)
    kernels += _lower_ufunc(np.subtract, errors, errors, slopes, alpha=0.5) + _lower_ufunc(
        np.multiply, errors, errors, slopes
    )
    return kernels + _lower_mean(result, errors)


def _lower_smooth_l1_loss_backward(
    result: Tensor, gradient: Tensor, left: Tensor, right: Tensor, reduction: int, beta: float
) -> Kernels:
    kernels = _lower_huber_slope(result, left, right, reduction, beta)[1] + _lower_ufunc(
        np.divide, result, result, float(left.numel())
    )
    return kernels + _lower_ufunc(np.multiply, result, result, gradient)


def _lower_std(result: Tensor, tensor: Tensor, dim: Dims = None, *, correction: float | None = None) -> Kernels:
    count = tensor.numel() - (1 if correction is None else correction)
    mean = th.empty((), dtype=tensor.dtype)
    return (
        _lower_mean(mean, tensor)
        + _lower_mean_square(result, tensor, mean, count)
        + _lower_ufunc(np.sqrt, result, result)
    )


def _lower_softmax(result: Tensor, tensor: Tensor, dim: int, half_to_float: bool) -> Kernels:
    total = th.empty_like(tensor.sum(dim, keepdim=True))
    kernels = _lower_logsumexp(total, tensor, [dim], True) + _lower_ufunc(np.subtract, result, tensor, total)
    # Rounding in a large total would leave the probabilities unnormalized.
    kernels += _lower_ufunc(np.exp, result, result) + _lower_sum(total, result, [dim], True)
    return kernels + _lower_ufunc(np.divide, result, result, total)


def _lower_logsumexp(result: Tensor, tensor: Tensor, dims: Sequence[int], keepdim: bool = False) -> Kernels:
    _require(len(dims) == 1)
    if tensor.numel() <= 64:
        return _lower_reduce(np.logaddexp, result, tensor, dims, keepdim)
    # NumPy reduces quickly only along a first axis.
    source, total = tensor.movedim(dims[0], 0), result.squeeze(dims[0]) if keepdim else result
    terms, peak, bound = source.new_empty(source.shape), total.new_empty(total.shape), th.finfo(total.dtype).max
    kernels = (
        _lower_copy(terms, source)
        + _lower_reduce(np.maximum, peak, terms, [0])
        + _lower_clamp(peak, peak, -bound, bound)
    )
    kernels += (
        _lower_ufunc(np.subtract, terms, terms, peak)
        + _lower_ufunc(np.exp, terms, terms)
        + _lower_reduce(np.add, total, terms, [0])
    )
    return kernels + _lower_ufunc(np.log, total, total) + _lower_ufunc(np.add, total, total, peak)


def _lower_clamp(result: Tensor, tensor: Tensor, low: Operand | None = None, high: Operand | None = None) -> Kernels:
    kernels = [] if low is None else _lower_ufunc(np.maximum, result, tensor, low)
    return kernels + ([] if high is None else _lower_ufunc(np.minimum, result, result if kernels else tensor, high))


def _lower_tanh_backward(result: Tensor, gradient: Tensor, output: Tensor) -> Kernels:
    slope = th.empty_like(output)
    kernels = _lower_ufunc(np.multiply, slope, output, output) + _lower_ufunc(np.subtract, slope, 1, slope)
    return kernels + _lower_ufunc(np.multiply, result, gradient, slope)


def _lower_put_where(result: Tensor, mask: Tensor, value: Operand) -> Kernels:
    target, source = _get_operands(result, value)
    # putmask repeats its values instead of broadcasting them.
    if mask.shape == result.shape and (source.size == 1 or source.shape == target.shape):
        return [partial(np.putmask, target, _as_array(mask), source)]
    return [partial(np.copyto, target, source, where=_as_array(mask))]


def _lower_where(result: Tensor, condition: Tensor, chosen: Tensor, other: Operand) -> Kernels:
    _get_operands(chosen, other)
    return _lower_copy(result, other) + _lower_put_where(result, condition, chosen)


def _lower_masked_fill(result: Tensor, tensor: Tensor, mask: Tensor, value: Operand) -> Kernels:
    return ([] if result.is_set_to(tensor) else _lower_copy(result, tensor)) + _lower_put_where(result, mask, value)


def _lower_pow(result: Tensor, tensor: Tensor, exponent: Operand) -> Kernels:
    _require(isinstance(tensor, Tensor), not isinstance(exponent, Tensor) and exponent in (1, 2))
    return _lower_copy(result, tensor) if exponent == 1 else _lower_ufunc(np.multiply, result, tensor, tensor)


def _get_row_indices(tensor: Tensor, dim: int, index: Tensor) -> tuple[np.ndarray, np.ndarray]:
    _require(tensor.dim() == 2, dim in (1, -1), index.shape == (len(tensor), 1))
    return np.arange(len(tensor))[:, None], _as_array(index)


def _lower_gather(result: Tensor, tensor: Tensor, dim: int, index: Tensor) -> Kernels:
    positions, source, target = _get_row_indices(tensor, dim, index), _as_array(tensor), _as_array(result)
    if len(tensor) == 1:
        return [partial(source.take, positions[1], None, target)]
    return [lambda: target.__setitem__(..., source[positions])]


def _lower_scatter(add: bool, result: Tensor, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Kernels:
    positions = _get_row_indices(tensor, dim, index)
    _require(isinstance(source, Tensor) and source.shape == index.shape)
    target, values = _get_operands(result, source)
    return [
        *_lower_copy(result, tensor),
        lambda: target.__setitem__(positions, target[positions] + values if add else values),
    ]


def _lower_cat(result: Tensor, parts: list[Tensor], dim: int = 0) -> Kernels:
    _require(*(part.numel() for part in parts))
    positions = result.split([part.shape[dim] for part in parts], dim)
    return [step for position, part in zip(positions, parts, strict=True) for step in _lower_copy(position, part)]


def _lower_stack(result: Tensor, parts: list[Tensor], dim: int = 0) -> Kernels:
    if result.dim() > 1:
        return _lower_cat(result, [part.unsqueeze(dim) for part in parts], dim)
    pairs = [(_get_scalar_view(position), _get_scalar_view(part)) for position, part in zip(result, parts, strict=True)]

    def copy_scalars() -> None:
        for position, part in pairs:
            position[0] = part[0]

    return [copy_scalars]


def _lower_multinomial(result: Tensor, probs: Tensor, count: int, replacement: bool = False) -> Kernels:
    """The race of exponentials that torch runs for one draw, on the same random numbers, without its input checks."""
    _require(count == 1)
    race = th.empty_like(probs)
    return [
        race.exponential_,
        *_lower_ufunc(np.divide, race, probs, race),
        *_lower_arg("argmax", result, race, -1, True),
    ]


def _lower_norms(results: list[Tensor], tensors: list[Tensor], order: float = 2) -> Kernels:
    _require(order == 2)
    flats = [_flatten(tensor) if tensor.numel() > SMALL_ARRAY else _as_array(_flatten(tensor)) for tensor in tensors]
    pairs: list[tuple[Any, Any]] = list(zip(map(_get_scalar_view, results), flats, strict=True))

    def compute_norms() -> None:
        for cell, flat in pairs:
            cell[0] = math.sqrt(flat.dot(flat))

    return [compute_norms]


def _lower_counter_update(sign: int, _: object, counters: list[Tensor], amounts: list[Tensor] | float) -> Kernels:
    """Adam keeps one step counter per parameter."""
    each = amounts if isinstance(amounts, list) else [th.as_tensor(amounts, dtype=th.float32)] * len(counters)
    pairs = list(zip(map(_get_scalar_view, counters), map(_get_scalar_view, each), strict=True))

    def update_counters() -> None:
        for counter, amount in pairs:
            counter[0] += sign * amount[0]

    return [update_counters]


def _lower_foreach_copy(_: object, targets: list[Tensor], sources: list[Tensor]) -> Kernels:
    return [step for target, source in zip(targets, sources, strict=True) for step in _lower_copy(target, source)]


_UFUNCS = {
    "abs": np.absolute,
    "add": np.add,
    "bitwise_and": np.bitwise_and,
    "bitwise_not": np.invert,
    "bitwise_or": np.bitwise_or,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "fmin": np.fmin,
    "ge": np.greater_equal,
    "gt": np.greater,
    "isnan": np.isnan,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logical_and": np.logical_and,
    "logical_not": np.logical_not,
    "logical_or": np.logical_or,
    "lt": np.less,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": np.tanh,
}

LOWERINGS: dict[str, Callable[..., Kernels]] = {
    **{name: partial(_lower_ufunc, ufunc) for name, ufunc in _UFUNCS.items()},
    "_foreach_add": partial(_lower_counter_update, 1),
    "_foreach_copy": _lower_foreach_copy,
    "_foreach_norm": _lower_norms,
    "_foreach_sub": partial(_lower_counter_update, -1),
    "_softmax": _lower_softmax,
    "_to_copy": _lower_copy,
    "addmm": _lower_addmm,
    "argmax": partial(_lower_arg, "argmax"),
    "cat": _lower_cat,
    "clamp": _lower_clamp,
    "clamp_min": _lower_clamp,
    "clone": _lower_copy,
    "copy": lambda result, _, source: _lower_copy(result, source),
    "gather": _lower_gather,
    "linalg_vector_norm": lambda result, tensor, order=2: _lower_norms([result], [tensor], order),
    "logsumexp": _lower_logsumexp,
    "masked_fill": _lower_masked_fill,
    "max": partial(_lower_extreme, np.maximum, "argmax"),
    "mean": _lower_mean,
    "min": partial(_lower_extreme, np.minimum, "argmin"),
    "mm": _lower_mm,
    "mse_loss": _lower_mse_loss,
    "mse_loss_backward": _lower_mse_loss_backward,
    "multinomial": _lower_multinomial,
    "pow": _lower_pow,
    "relu": lambda result, tensor: _lower_clamp(result, tensor, 0),
    "rsub": lambda result, tensor, other: _lower_ufunc(np.subtract, result, other, tensor),
    "scatter": partial(_lower_scatter, False),
    "scatter_add": partial(_lower_scatter, True),
    "smooth_l1_loss": _lower_smooth_l1_loss,
    "smooth_l1_loss_backward": _lower_smooth_l1_loss_backward,
    "sort": _lower_sort,
    "stack": _lower_stack,
    "std": _lower_std,
    "sum": _lower_sum,
    "tanh_backward": _lower_tanh_backward,
    "where": _lower_where,
    "zeros_like": lambda result, *_, **__: _lower_copy(result, 0),
}
