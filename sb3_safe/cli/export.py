"""``export``: write a saved model's deterministic policy as an ONNX file."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe.algorithms import off_policy, on_policy
from sb3_safe.algorithms.runtime import get_runtime
from sb3_safe.algorithms.storage import SafeStorage
from sb3_safe.checkpoint.archive import ArchiveMetadata, open_archive
from sb3_safe.checkpoint.pickles import unpickle_without_gym
from sb3_safe.normalization.record import Normalization

# Only training needs these. They may hold another Python's bytecode, need an env, or take gigabytes.
_TRAINING_ATTRIBUTES: dict[str, Any] = {
    "learning_rate": 1e-3,
    "lr_schedule": None,
    "clip_range": 0.2,
    "clip_range_vf": None,
    "action_noise": None,
    "buffer_size": 1,
    "optimize_memory_usage": False,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "rollout_buffer_class": None,
    "rollout_buffer_kwargs": {},
    "verbose": 0,
}


def export_file(model_path: Path, output_path: Path, vec_normalize_path: Path | None = None) -> int:
    """Export a zip of any of the twelve algorithms, print the file's inputs and outputs, and return the exit status.

    :param model_path: A zip that SB3 or this package saved. It is unpickled, as by ``load``.
    :param output_path: The ONNX file
    :param vec_normalize_path: The file that ``VecNormalize.save`` wrote, for a zip without statistics
    :raises ValueError: If a file cannot be loaded, or the policy cannot be exported
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = _load_model(model_path)
        if vec_normalize_path is not None:
            _add_statistics(model, vec_normalize_path)
        try:
            model.export(output_path)
        except ImportError as error:
            raise ValueError(str(error)) from error
    print(
        f"Wrote {output_path}. Its outputs in ONNX Runtime match those of predict.",
        *_describe_interface(output_path),
        sep="\n",
    )
    for warning in caught:
        if warning.category is UserWarning:
            print(f"warning: {warning.message}", file=sys.stderr)
    return 0


def _load_model(path: Path) -> SafeStorage:
    with open_archive(path) as archive:
        metadata = ArchiveMetadata(archive)
    custom_objects = {name: value for name, value in _TRAINING_ATTRIBUTES.items() if name in metadata.data}
    try:
        with metadata.pickles.prepare_custom_objects(custom_objects, {}) as objects:
            name = metadata.get_algorithm_name(objects)
        if name is None:
            raise ValueError(f"The policy in {path} belongs to no known algorithm. Use load(path).export(output_path).")
        if name == "PPO" and "clip_range" not in metadata.data:
            name = "TRPO" if "cg_max_steps" in metadata.data else "A2C"
        algorithm = getattr(on_policy if "gae_lambda" in metadata.data else off_policy, f"Safe{name}")
        return algorithm.load(path, device="cpu", custom_objects=custom_objects)
    except (ImportError, RuntimeError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} cannot be loaded ({error}). If it needs your own modules, run the command in their directory."
        ) from error


def _add_statistics(model: SafeStorage, path: Path) -> None:
    origin = get_runtime(model).origin
    if origin.get_normalization(None) is not None:
        raise ValueError("The zip records its own normalization. Omit --vec-normalize.")
    with path.open("rb") as file:
        try:
            normalizer = unpickle_without_gym(file)
        except Exception as error:
            raise ValueError(f"{path} is not a file of VecNormalize.save ({error!r}).") from error
    if not isinstance(normalizer, VecNormalize):
        raise ValueError(f"{path} holds a {type(normalizer).__name__}, not a VecNormalize.")
    origin.on_set_parameters(Normalization.from_vec_normalize(normalizer), None, is_trained=True, inferred=None)


def _describe_interface(path: Path) -> list[str]:
    import onnx

    graph, lines = onnx.load(path if path.suffix else f"{path}.onnx", format="protobuf").graph, []
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
            lines.append(f"  {role} {value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]")
    return lines
