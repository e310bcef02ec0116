"""Converts a model's policy to ONNX with torch's exporter, and verifies the result in ONNX Runtime."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_safe.compat.library_code import SB3_PACKAGES, is_defined_in
from sb3_safe.compat.patching import is_overridden
from sb3_safe.compat.torch_internals import distribution_validation_disabled
from sb3_safe.core.version import __version__
from sb3_safe.export.graph import STATE_NAMES, DeployedPolicy, copy_policy, get_extra_input_names
from sb3_safe.export.preprocessing import Preprocessing
from sb3_safe.export.verification import create_sample_inputs, find_difference, predict_outputs

# The exporter specializes a batch dimension of size 1, so the graph is traced with the first and verified with all.
_BATCH_SIZES = (3, 1, 64)
_OPSET_VERSION = 18
_CONVERSION_ERROR = (
    "torch's exporter cannot convert the policy. In your own modules, replace a branch on a tensor's value with "
    "torch.where, len(batch) with batch.shape[0], and NumPy calls with torch's"
)


def convert_to_onnx(model: BaseAlgorithm, preprocessing: Preprocessing) -> bytes:
    """Return the content of a verified ONNX file. The model and the random generators are left unchanged.

    :param model: Any of the twelve algorithms, on any device
    :param preprocessing: The steps to include before the policy
    :raises ImportError: If the ``export`` extra is not installed
    :raises ValueError: If the policy cannot be exported, or ONNX Runtime's outputs differ from those of ``predict``
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"export needs {error.name}. Install it with: pip install onnx onnxruntime onnxscript"
        ) from error

    inputs = preprocessing.inputs
    with th.random.fork_rng(devices=[]), distribution_validation_disabled:
        with _reraise_as_value_error("The policy cannot be copied for export"):
            policy = copy_policy(model)
        predict = model.predict if _has_user_defined_predict(model) else policy.predict
        batches = [create_sample_inputs(policy, inputs.values(), batch_size) for batch_size in _BATCH_SIZES]
        expected_outputs = [predict_outputs(predict, policy, inputs, samples) for samples in batches]
        extra_names = get_extra_input_names(policy)
        output_names = ["action", *(f"next_{name}" for name in extra_names if name in STATE_NAMES)]
        input_names = [*(_get_input_name(key, [*extra_names, *output_names]) for key in inputs), *extra_names]
        batch_axes = [0] * len(inputs) + [int(name in STATE_NAMES) for name in extra_names]
        with _reraise_as_value_error(_CONVERSION_ERROR), _suppress_exporter_output():
            program = _run_exporter(DeployedPolicy(policy, inputs).eval(), batches[0], batch_axes)
    _name_interface(program.model.graph, input_names, output_names)
    program.model.doc_string = "\n".join(preprocessing.notes)
    program.model.metadata_props["sb3_safe"] = __version__
    paddings = (each.frame_padding for each in inputs.values())
    if padding := {
        name: frame.tolist() for name, frame in zip(input_names, paddings, strict=False) if frame is not None
    }:
        program.model.metadata_props["frame_padding"] = json.dumps(padding)
    content = program.model_proto.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with _reraise_as_value_error("ONNX Runtime cannot run the exported policy"):
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        actual_outputs = [session.run(output_names, dict(zip(input_names, each, strict=True))) for each in batches]
    for expected_batch, actual_batch in zip(expected_outputs, actual_outputs, strict=True):
        for name, expected, actual in zip(output_names, expected_batch, actual_batch, strict=True):
            if difference := find_difference(name, expected, actual, policy.action_space if name == "action" else None):
                raise ValueError(
                    f"The exported policy does not match predict: {difference}. Look for random operations, or for "
                    "NumPy code in an override of predict or obs_to_tensor. Nothing was written."
                )
    return bytes(content)


def _has_user_defined_predict(model: BaseAlgorithm) -> bool:
    owner = next(base for base in type(model).__mro__ if "predict" in vars(base))
    return is_overridden(model, "predict") or not is_defined_in(owner, {*SB3_PACKAGES, "sb3_safe"})


def _get_input_name(key: str | None, reserved_names: list[str]) -> str:
    if key is None:
        return "observation"
    return f"observation.{key}" if key in reserved_names else str(key)


def _run_exporter(module: DeployedPolicy, samples: list[np.ndarray], batch_axes: list[int]) -> Any:
    batch = th.export.Dim("batch")
    # torch.onnx.export would fall back to capture methods that keep only the branch which the samples take.
    exported = th.export.export(
        module,
        tuple(map(th.from_numpy, samples)),
        dynamic_shapes={"inputs": tuple({axis: batch} for axis in batch_axes)},
        strict=False,
    )
    program = th.onnx.export(exported, dynamo=True, opset_version=_OPSET_VERSION, verbose=False)
    assert program is not None
    return program


def _name_interface(graph: Any, input_names: list[str], output_names: list[str]) -> None:
    """Name the inputs, the outputs and the batch dimension, and remove the stack traces that nodes carry."""
    batch_dimension = graph.inputs[0].shape[0]
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    for value in values:
        # A Dict key may equal a name that the exporter has chosen.
        if value.name in (*input_names, *output_names):
            value.name = f"internal.{value.name}"
        if value.shape is not None:
            value.shape = type(value.shape)(["batch" if size == batch_dimension else size for size in value.shape])
    for value, name in zip((*graph.inputs, *graph.outputs), (*input_names, *output_names), strict=True):
        value.name = name
    for node in graph:
        node.metadata_props.clear()


@contextlib.contextmanager
def _reraise_as_value_error(summary: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0]
        raise ValueError(f"{summary}. Nothing was written. {type(cause).__name__}: {reason}") from error


@contextlib.contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """The exporter logs, warns of and prints its own internals, such as the absence of torchvision."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_level)
