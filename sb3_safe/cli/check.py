"""``check``: whether saved models are intact and finite, and what they need. Only tensors are unpickled."""

from __future__ import annotations

import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch as th

from sb3_safe.checkpoint.archive import ArchiveMetadata, get_tensor_shapes, open_archive
from sb3_safe.core.trees import iterate_named_leaves

_LIBRARIES = ("Python", "NumPy", "PyTorch", "Gymnasium", "Gym", "Stable-Baselines3", "sb3_safe")


def check_files(paths: Iterable[str]) -> int:
    """Print a verdict on each file, and return the exit status.

    :param paths: The paths of saved models
    """
    status = 0
    for path in paths:
        try:
            with open_archive(path) as archive:
                metadata = ArchiveMetadata(archive)
                problems = list(_iterate_problems(archive, metadata))
            details = [*_describe_versions(metadata), f"Normalization: {_describe_normalization(metadata)}"]
        except (OSError, ValueError) as error:
            problems, details = [str(error)], []
        print(f"{path}: {'BAD' if problems else 'intact and finite'}", *problems, *details, sep="\n  ")
        status |= bool(problems)
    return status


def _iterate_problems(archive: zipfile.ZipFile, metadata: ArchiveMetadata) -> Iterator[str]:
    yield from (f"It cannot be loaded: {name} is missing." for name in metadata.find_missing_names())
    yield from metadata.pickles.iterate_problems()
    if metadata.normalization and (invalid := metadata.normalization.find_invalid()):
        yield f"{invalid.label} {invalid.state}"
    states = {}
    for entry in (name for name in archive.namelist() if name.endswith(".pth")):
        try:
            state = th.load(io.BytesIO(archive.read(entry)), map_location="cpu", weights_only=True)
            states[entry.removesuffix(".pth")] = {**state}
        except Exception:
            # The type of torch's exception depends on the damage.
            yield f"{entry} is damaged or holds something other than tensors, so it was not loaded."
    for label, tensor in iterate_named_leaves(states, th.Tensor):
        if invalid_count := int((~tensor.isfinite()).sum()):
            yield f"{label}: {invalid_count:,} of {tensor.numel():,} values are not finite"
    if "policy" in states:
        yield from _iterate_shape_mismatches(states, metadata.shapes)


def _iterate_shape_mismatches(states: dict[str, dict[str, Any]], expected: dict[str, list[int]]) -> Iterator[str]:
    """Compare the weights with the recorded shapes, and with the optimizers' state."""
    actual = get_tensor_shapes(states["policy"])
    if expected and (changed := [name for name in expected | actual if expected.get(name) != actual.get(name)]):
        yield f"policy.pth does not fit the model: {', '.join(changed)} is missing, new or of another shape."
    optimizers = {name: state for name, state in states.items() if name.endswith("optimizer")}
    modules = {name: state for name, state in states.items() if name not in optimizers}
    weight_shapes = Counter(tensor.shape for _, tensor in iterate_named_leaves(modules, th.Tensor))
    for name, state in optimizers.items():
        try:
            parameter_count = sum(len(group["params"]) for group in state["param_groups"])
            moments = (each.get("exp_avg", each.get("square_avg")) for each in state["state"].values())
            moment_shapes = Counter(moment.shape for moment in moments if moment is not None)
            fits = parameter_count <= weight_shapes.total() and moment_shapes <= weight_shapes
        except (KeyError, TypeError, AttributeError):
            fits = False
        if not fits:
            yield f"{name}.pth does not fit the weights."


def _describe_versions(metadata: ArchiveMetadata) -> list[str]:
    versions = [f"{name} {metadata.versions[name]}" for name in _LIBRARIES if name in metadata.versions]
    return [f"Saved with {', '.join(versions)}."] if versions else []


def _describe_normalization(metadata: ArchiveMetadata) -> str:
    normalization = metadata.normalization
    if metadata.has_unrecorded_vec_normalize:
        return "not recorded, but it was trained under VecNormalize, and needs that wrapper's own file."
    if normalization is None:
        return "not recorded. If it was trained under VecNormalize, it needs that wrapper's own file."
    if sources := normalization.get_statistics(include_rewards=False):
        labels = ", ".join(label if wrapper == "VecNormalize" else f"{label} ({wrapper})" for wrapper, label in sources)
        return f"needed for {labels}. The zip holds the statistics: use env = model.normalized(env)."
    if normalization.get_statistics():
        return "of rewards alone, needed only to continue training."
    if normalization.vec_wrappers is None:
        return "no VecNormalize. The version that saved it did not record Gymnasium's NormalizeObservation."
    return "none."
