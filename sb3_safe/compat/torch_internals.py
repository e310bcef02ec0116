"""Every private name of torch's that the package uses. If one goes away, the fast path is switched off.

:data MISSING: The names that this version of torch lacks
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any

import torch as th
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer

from sb3_safe.compat.patching import GlobalSwitch

MISSING: list[str] = []


def _resolve_name(name: str, fallback: object = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return fallback


def _require_attributes(owner: Callable[[], object], *names: str) -> tuple[str, ...]:
    example = owner()
    MISSING.extend(f"{type(example).__name__}.{name}" for name in names if not hasattr(example, name))
    return names


def _compute_each_norm(tensors: list[Tensor]) -> list[Tensor]:
    return [th.linalg.vector_norm(tensor) for tensor in tensors]


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


# The guards need these with or without the fast path.
foreach_norm: Callable[[list[Tensor]], list[Tensor]] = _resolve_name("torch._foreach_norm", _compute_each_norm)
foreach_copy: Callable[[list[Tensor], list[Tensor]], None] = _resolve_name("torch._foreach_copy_", _copy_each)

foreach_add, foreach_sub, foreach_lerp = (_resolve_name(f"torch._foreach_{name}_") for name in ("add", "sub", "lerp"))
fused_adam, fused_adamw = _resolve_name("torch._fused_adam_"), _resolve_name("torch._fused_adamw_")
# Only some builds have it, and nothing depends on it.
onednn_linear: Any = getattr(th.ops.mkldnn, "_linear_pointwise", None)
DispatchMode = _resolve_name("torch.utils._python_dispatch.TorchDispatchMode", object)
no_dispatch_modes = _resolve_name("torch.utils._python_dispatch._disable_current_modes")

_MODULE_HOOKS = _require_attributes(
    nn.Module, "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_MODULE_TABLES = _require_attributes(nn.Module, "_modules", "_parameters", "_buffers")
_TENSOR_HOOKS = list(map(attrgetter, _require_attributes(Tensor, "_backward_hooks", "_post_accumulate_grad_hooks")))
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# Making an optimizer to look at would import torch's compiler, which takes seconds.
_REGISTERED = Optimizer.register_step_pre_hook.__code__.co_names + Optimizer.register_step_post_hook.__code__.co_names
MISSING.extend(f"Optimizer.{name}" for name in _STEP_HOOKS if name not in _REGISTERED)
# What nn.Module.__call__ hands over to, hooks included.
MODULE_CALL, _COMPILED_CALL = _require_attributes(nn.Module, "_call_impl", "_compiled_call_impl")
_require_attributes(lambda: th.ops.aten.add.Tensor, "_schema")

GLOBAL_MODULE_HOOKS = [_resolve_name(f"torch.nn.modules.module._global{name}") for name in _MODULE_HOOKS]
_GLOBAL_STEP_HOOKS = [
    _resolve_name(f"torch.optim.optimizer._global_optimizer_{when}_hooks") for when in ("pre", "post")
]
is_tracing: Callable[[], bool] = _resolve_name("torch._C._is_tracing", th.jit.is_tracing)
# Each tells whether a mode, such as autocast, tracing or a default device, changes what torch's functions do.
MODE_PROBES: list[Callable[[], object]] = [
    is_tracing,
    *(_resolve_name(f"torch._C.{name}") for name in ("_len_torch_function_stack", "_len_torch_dispatch_stack")),
    *(_resolve_name(f"torch._C.{name}") for name in ("_is_any_autocast_enabled", "_are_functorch_transforms_active")),
    th.is_anomaly_enabled,
    th.is_inference_mode_enabled,
    th.compiler.is_compiling,
]

_HAS_FP32_PRECISION = hasattr(th.backends, "fp32_precision")
VALIDATE_ARGS = "_validate_args"

# torch has no public name for the class of an ATen operation.
Op = Any
Hooks = dict[int, Callable[..., object]]


def get_module_hooks(module: nn.Module) -> list[Hooks]:
    """Return the dicts of hooks that fire when a module is called, global ones aside."""
    return [getattr(module, name) for name in _MODULE_HOOKS]


def has_default_call(module: nn.Module) -> bool:
    """Return whether every call of a module goes through its ``MODULE_CALL``."""
    return type(module).__call__ is nn.Module.__call__ and vars(module).get(_COMPILED_CALL) is None


def get_module_dicts(module: nn.Module) -> list[Mapping[str, object]]:
    """Return the dicts of a module's children, parameters and buffers."""
    return [getattr(module, name) for name in _MODULE_TABLES]


def get_tensor_hooks(tensors: list[Tensor]) -> list[Hooks]:
    """Return the dicts of hooks, where there are any, that fire when these tensors get their gradients."""
    return [*filter(None, map(_TENSOR_HOOKS[0], tensors)), *filter(None, map(_TENSOR_HOOKS[1], tensors))]


def get_step_hooks(optimizer: Optimizer) -> list[Hooks]:
    """Return the dicts of hooks that fire around an optimizer's step. A missing dict counts as non-empty."""
    return [*(getattr(optimizer, name, {0: print}) for name in _STEP_HOOKS), *_GLOBAL_STEP_HOOKS]


def get_schema(op: Op) -> th.FunctionSchema:
    """Return the signature of an ATen operation."""
    return op._schema


def unwrap_compiled(module: object) -> object:
    """Return the module inside what ``torch.compile`` has made of it, or else the object itself."""
    return getattr(module, "_orig_mod", module)


def get_cuda_precision_settings() -> tuple[object, ...]:
    """Return the global settings by which cuBLAS and cuDNN choose their kernels."""
    backends: Any = th.backends
    # From torch 2.9 on, reading allow_tf32 raises once the newer setting has been used.
    if _HAS_FP32_PRECISION:
        return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision, backends.cudnn.deterministic
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.deterministic


def release_capture_pool(device: th.device, pool: object) -> None:
    """Take the allocator out of a CUDA graph's memory pool, after its capture has failed."""
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        getattr(th._C, name, lambda *_: None)(device.index, pool)


def get_group_store(group: Any) -> Any:
    """Return the store of a process group. An older torch has no public way to it."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return th.distributed.distributed_c10d._get_process_group_store(group)


def get_group_timeout(group: Any) -> timedelta:
    """Return the timeout of a process group. Its store has the same, unless the user has supplied the store."""
    try:
        return min(group._get_backend(device).options._timeout for device in group._device_types)
    except (AttributeError, RuntimeError, ValueError):
        return get_group_store(group).timeout


def _disable_validation() -> Callable[[], None]:
    previous = getattr(Distribution, VALIDATE_ARGS, True)
    Distribution.set_default_validate_args(False)
    return partial(Distribution.set_default_validate_args, previous)


# Turns off torch's checks of a distribution's arguments, which raise without naming a cause.
distribution_validation_disabled = GlobalSwitch(_disable_validation)
