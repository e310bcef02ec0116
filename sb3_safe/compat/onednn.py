"""Large matrix products on CPUs where torch's own use half of the vector width.

torch calls MKL, which keeps AVX-512 for Intel's CPUs. oneDNN ships with torch too, and uses it on AMD's.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch as th
from torch import Tensor, nn

from sb3_safe.compat.torch_internals import MODE_PROBES, onednn_linear

# Below this many multiplications per thread, or along a shorter side, oneDNN spends on setting up what it saves.
_MIN_WORK = 1 << 22
_MIN_SIDE = 8


@functools.cache
def _is_mkl_limited_to_avx2() -> bool:
    name = th.cpu.get_capabilities().get("cpu_name", "") if hasattr(th.cpu, "get_capabilities") else ""
    return th.backends.mkl.is_available() and th.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in name


def is_onednn_faster(left: Tensor, right: Tensor, bias: Tensor | None = None) -> bool:
    """Return whether :func:`multiply_matrices` can take these matrices, and gains on torch's own operation."""
    sides, tensors = (*left.shape, right.shape[1]), [each for each in (left, right, bias) if each is not None]
    return (
        math.prod(sides) >= _MIN_WORK * th.get_num_threads()
        and min(sides) >= _MIN_SIDE
        and (bias is None or (bias.shape == sides[2:] and bias.is_contiguous()))
        and all(each.is_cpu and each.dtype == th.float32 for each in tensors)
        and (right.is_contiguous() or right.T.is_contiguous())
        and onednn_linear is not None
        and bool(th.backends.mkldnn.enabled)
        and _is_mkl_limited_to_avx2()
    )


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``left @ right + bias`` from oneDNN, with no gradient."""
    return onednn_linear(left, right.T, bias, "none", [], "")


class _Linear(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return multiply_matrices(inputs, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (inputs, weight), (gradient,) = ctx.saved_tensors, gradients
        # A second derivative needs torch's own.
        multiply = th.mm if th.is_grad_enabled() else multiply_matrices
        return multiply(gradient, weight), multiply(gradient.T, inputs), gradient.sum(dim=0)


def apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Return what an unmodified layer gives for a batch."""
    is_supported = layer.bias is not None and inputs.is_contiguous() and not any(probe() for probe in MODE_PROBES)
    is_faster = is_supported and is_onednn_faster(inputs, layer.weight.T, layer.bias)
    return _Linear.apply(inputs, layer.weight, layer.bias) if is_faster else layer(inputs)
