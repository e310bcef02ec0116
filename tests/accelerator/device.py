"""Importing this module registers the torch device ``"mock"`` for the rest of the process.

It keeps its tensors in the host's memory and computes with the CPU's kernels, under the rules of a GPU. It cannot show
what depends on ``torch.cuda``, on streams or on a GPU's own rounding.
"""

from functools import partial
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from gymnasium.wrappers import DtypeObservation
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE_NAME = "mock"
# sync_count counts host synchronizations. is_mps applies the rules of MPS instead of CUDA's. nan_draw_count counts
# draws from NaN probabilities, each of which would corrupt a CUDA context.
state = SimpleNamespace(sync_count=0, is_mps=False, nan_draw_count=0)

_setup_privateuseone_for_python_backend(DEVICE_NAME)
CPU_KERNELS = th.DispatchKeySet(th.DispatchKey.CPU)
aten, host_storages = th.ops.aten, WeakKeyDictionary()


def is_mock(value):
    return getattr(getattr(value, "device", value), "type", None) == DEVICE_NAME


def map_nested(function, value):
    return (
        type(value)([map_nested(function, item) for item in value]) if type(value) in (list, tuple) else function(value)
    )


def redispatch_to_cpu(op, *args, **kwargs):
    """Run the CPU's kernel on the device's tensors as they are, which works if it only changes their layout."""
    return op.redispatch(CPU_KERNELS, *args, **kwargs)


def wrap_host_storage(host_storage):
    storage = th._C._construct_storage_from_data_pointer(
        host_storage.data_ptr(), th.device(DEVICE_NAME, 0), host_storage.nbytes()
    )
    host_storages[storage] = host_storage
    return storage


def set_storage(tensor, storage, template):
    return redispatch_to_cpu(
        aten.set_.source_Storage_storage_offset,
        tensor,
        storage,
        template.storage_offset(),
        template.shape,
        template.stride(),
    )


def to_mock(tensor):
    if state.is_mps and tensor.dtype == th.float64:
        raise TypeError("This device has no float64.")
    return set_storage(
        th._C._acc.create_empty_tensor((0,), tensor.dtype), wrap_host_storage(tensor.untyped_storage()), tensor
    )


def to_host(value):
    if not is_mock(value):
        return value
    if isinstance(value, th.device):
        return th.device("cpu")
    return set_storage(th.empty(0, dtype=value.dtype, device="cpu"), host_storages[value.untyped_storage()], value)


def enforce_gpu_rules(op, name, args, kwargs):
    def reject_host_tensor(value):
        if th.is_tensor(value) and value.is_cpu and (value.dim() or name.startswith(("cat", "_fused"))):
            raise RuntimeError(f"{op} got tensors on two devices.")

    is_indexing = name in ("index", "_index_put_impl_")
    map_nested(reject_host_tensor, (args[0], args[2:]) if is_indexing else (*args, *kwargs.values()))
    if is_indexing:
        state.sync_count += name == "index" and any(index is not None and index.dtype == th.bool for index in args[1])
    else:
        state.sync_count += th.Tag.data_dependent_output in op.tags or name in ("nonzero", "masked_select", "_unique2")
    if name == "multinomial" or (name == "bernoulli_" and th.is_tensor(args[1])):
        state.nan_draw_count += bool(to_host(args[name != "multinomial"]).isnan().any())


def run_operator(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if name in ("view", "as_strided", "_reshape_alias", "unfold", "set_"):
        return redispatch_to_cpu(op, *args, **kwargs)
    if name == "_copy_from":
        source, target = args[:2]
        state.sync_count += not is_mock(target)
        to_host(target).copy_(to_host(source))
        return target
    enforce_gpu_rules(op, name, args, kwargs)
    arguments_by_id = {}

    def convert_argument(value):
        host_value = to_host(value)
        if host_value is not value and th.is_tensor(host_value):
            arguments_by_id[id(host_value)] = value, host_value
        return host_value

    def convert_result(host_value):
        if id(host_value) not in arguments_by_id:
            return to_mock(host_value) if th.is_tensor(host_value) else host_value
        tensor = arguments_by_id[id(host_value)][0]
        return (
            tensor
            if tensor.shape == host_value.shape
            else set_storage(tensor, wrap_host_storage(host_value.untyped_storage()), host_value)
        )

    # A scalar operand arrives as a Python number, which only the overload packet accepts.
    kernel = op.overloadpacket if op._overloadname.startswith("Tensor") else op
    return map_nested(
        convert_result,
        kernel(
            *map_nested(convert_argument, args),
            **{key: map_nested(convert_argument, value) for key, value in kwargs.items()},
        ),
    )


def cast_observations(env):
    """Cast to float32, since SB3 would copy float64 observations to the device."""
    return DummyVecEnv([partial(DtypeObservation, each, np.float32) for each in env.envs])


def compute_lstm_cell(input_gates, hidden_gates, cell_state, *biases):
    gates = sum((bias for bias in biases if bias is not None), input_gates + hidden_gates)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state, gates


libraries = th.library.Library("_", "IMPL"), th.library.Library("aten", "IMPL")
libraries[0].fallback(run_operator, "PrivateUse1")
for operator in (aten.mse_loss, aten.smooth_l1_loss, aten.convolution, aten.convolution_backward):
    libraries[1].impl(operator.default, partial(run_operator, operator.default), "PrivateUse1")
libraries[1].impl("_thnn_fused_lstm_cell", compute_lstm_cell, "AutogradPrivateUse1")
# Without this, Module.to would create new parameters, and leave the optimizer with the old ones.
libraries[1].impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
th.Tensor.is_cuda = property(lambda tensor: is_mock(tensor) and not state.is_mps)
th.autograd.set_multithreading_enabled(False)

# torch.save, torch.load and deepcopy work on operator storages.
clone = th.UntypedStorage.clone
th.UntypedStorage.clone = lambda storage: (
    wrap_host_storage(host_storages[storage].clone()) if is_mock(storage) else clone(storage)
)
th.UntypedStorage.cpu = lambda storage: host_storages.get(storage, storage)
th.serialization.register_package(
    1,
    lambda storage: DEVICE_NAME if is_mock(storage) else None,
    lambda host_storage, tag: wrap_host_storage(host_storage) if DEVICE_NAME in tag else None,
)
