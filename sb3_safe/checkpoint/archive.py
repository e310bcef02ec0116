"""A saved model's zip: validating it, reading its metadata, and adding this package's entry."""

from __future__ import annotations

import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
from sb3_contrib import QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import json_to_data, open_path
from torch import Tensor

from sb3_safe.checkpoint.pickles import PickledAttributes
from sb3_safe.core.version import __version__
from sb3_safe.normalization.record import Normalization

File = str | Path | io.BufferedIOBase

# SB3 drops an unknown entry when it saves. It would keep an attribute, which would then be stale.
_RECORD_ENTRY = "sb3_safe.json"
_REQUIRED_ATTRIBUTES = ("policy_class", "policy_kwargs", "observation_space", "action_space", "n_envs", "verbose")
_ACTOR_AND_CRITIC = ("actor.optimizer", "critic.optimizer")
# The optimizers that an algorithm saves, by an attribute that only its family has.
_OPTIMIZERS_BY_ATTRIBUTE = {
    "gae_lambda": ("policy.optimizer",),
    "exploration_rate": ("policy.optimizer",),
    "policy_delay": _ACTOR_AND_CRITIC,
    "target_entropy": _ACTOR_AND_CRITIC,
}
_ALGORITHMS_BY_POLICY = {
    next(iter(algorithm.policy_aliases.values())): algorithm.__name__
    for algorithm in (PPO, MaskablePPO, RecurrentPPO, SAC, TD3, DQN, TQC, CrossQ, QRDQN)
}
_SHARED_POLICY_NAMES = {"PPO": "PPO, A2C or TRPO", "TD3": "TD3 or DDPG"}


@contextmanager
def open_archive(path: File, require_data: bool = True) -> Iterator[zipfile.ZipFile]:
    """Open and validate a saved model.

    :param path: A path, which follows SB3's rules, or an open file
    :param require_data: If False, a zip that holds only parameters is accepted too
    :raises ValueError: If the file is empty, truncated or damaged
    """
    file = open_path(os.fspath(path) if isinstance(path, os.PathLike) else path, "r", suffix="zip")
    name, start = getattr(file, "name", "The file"), file.tell()
    try:
        if not file.seek(0, os.SEEK_END):
            raise ValueError(f"{name} is empty. The process that saved it was stopped before it wrote anything.")
        file.seek(0)
        has_zip_signature = b"PK\x03\x04".startswith(file.read(4))
        try:
            archive = zipfile.ZipFile(file)
            entries = archive.namelist()
            # In a truncated file, zipfile finds the directory of one of the tensor files, which are zips too.
            is_truncated = "data" not in entries and any(item.header_offset for item in archive.infolist()[:1])
        except zipfile.BadZipFile:
            entries, is_truncated = [], has_zip_signature
        has_parameters = any(entry.endswith(".pth") and "/" not in entry for entry in entries)
        if is_truncated:
            raise ValueError(f"{name} is cut short: a save or a copy of it did not finish. Use an earlier checkpoint.")
        if "data" not in entries and (require_data or not has_parameters):
            remedy = " It holds only parameters: use model.set_parameters(path)." if has_parameters else ""
            if nested_entry := next((entry for entry in entries if entry.endswith("/data")), None):
                remedy = f" It has {nested_entry!r}: compress the files in that directory, not the directory."
            # Scripts that were written for SB3 match "wasn't a zip-file".
            raise ValueError(
                f"{name} is not a model saved by SB3: it wasn't a zip-file with an entry named 'data'.{remedy}"
            )
        try:
            damaged_entry = archive.testzip()
        except (zlib.error, EOFError, OSError, RuntimeError) as error:
            damaged_entry = f"an entry ({error})"
        if damaged_entry:
            raise ValueError(f"{name} is damaged: the checksum of {damaged_entry} is wrong. Use an earlier checkpoint.")
        yield archive
    finally:
        file.seek(start) if file is path else file.close()


class ArchiveMetadata:
    """What can be read from a model's zip without unpickling.

    :ivar data: The entry ``data``, in which pickled attributes are still encoded
    :ivar versions: The version of each library that saved the zip
    :ivar normalization: None if the zip has no record of it, as with plain SB3
    :ivar shapes: The shape of each of the policy's tensors when it was saved, if the zip has a record of it
    :raises ValueError: If the metadata cannot be parsed
    """

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.name, self._entries = archive.filename or "The file", archive.namelist()
        system = archive.read("system_info.txt").decode(errors="replace") if "system_info.txt" in self._entries else ""
        self.versions = dict(re.findall(r"^(?:- )?(.+?): (\S+)", system.replace("Numpy", "NumPy"), re.MULTILINE))
        try:
            self.data = json.loads(archive.read("data"))
            self.pickles = PickledAttributes(self.name, self.data, self.versions)
            record = json.loads(archive.read(_RECORD_ENTRY)) if _RECORD_ENTRY in self._entries else {}
            self.normalization = Normalization.from_json(saved) if (saved := record.get("normalization")) else None
            self.shapes: dict[str, list[int]] = dict(record.get("shapes", {}))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.name} is damaged: its settings cannot be read ({error!r}).") from error
        self.versions |= {"sb3_safe": record["version"]} if "version" in record else {}
        self.is_trained = bool(self.data.get("num_timesteps"))

    @property
    def has_unrecorded_vec_normalize(self) -> bool:
        """Whether the model is on-policy and had a ``VecNormalize``, the only case that sets this attribute."""
        return self.normalization is None and "gae_lambda" in self.data and bool(self.data.get("_last_original_obs"))

    def find_missing_names(self) -> list[str]:
        """Return the entries and attributes that SB3 needs to load the model, and that the zip lacks."""
        optimizers = (names for attribute, names in _OPTIMIZERS_BY_ATTRIBUTE.items() if attribute in self.data)
        entries = {"policy"}.union(*optimizers)
        if str(self.data.get("ent_coef")).startswith("auto"):
            # Early releases of SB3 wrote tensors.pth, which it still reads.
            entries |= {"ent_coef_optimizer", "tensors" if "tensors.pth" in self._entries else "pytorch_variables"}
        return [
            *sorted({f"{entry}.pth" for entry in entries}.difference(self._entries)),
            *(name for name in _REQUIRED_ATTRIBUTES if name not in self.data),
        ]

    def get_algorithm_name(self, custom_objects: dict[str, Any]) -> str | None:
        """Unpickle the policy's class, and return the name of an SB3 algorithm that uses it, if there is one."""
        entry = json.dumps({"policy_class": self.data.get("policy_class")})
        return _get_algorithm_name(json_to_data(entry, custom_objects).get("policy_class"))

    def check_algorithm(
        self, class_name: str, policies: Iterable[type[BasePolicy]], custom_objects: dict[str, Any]
    ) -> None:
        """Raise ``ValueError`` if the saved policy belongs to another algorithm than ``policies`` do."""
        saved_name = self.get_algorithm_name(custom_objects)
        if saved_name and saved_name not in map(_get_algorithm_name, policies):
            raise ValueError(
                f"{self.name} holds a model of {_SHARED_POLICY_NAMES.get(saved_name, saved_name)}, which does not fit "
                f"{class_name}. Load it with that class."
            )


def _get_algorithm_name(policy_class: object) -> str | None:
    bases = getattr(policy_class, "__mro__", ())
    return next((_ALGORITHMS_BY_POLICY[base] for base in bases if base in _ALGORITHMS_BY_POLICY), None)


def add_record(file: io.BytesIO, normalization: Normalization | None, weights: Mapping[str, object]) -> None:
    """Add this package's entry to a zip that SB3 has written."""
    record = {
        "version": __version__,
        "normalization": normalization and normalization.to_json(),
        "shapes": get_tensor_shapes(weights),
    }
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(_RECORD_ENTRY, json.dumps(record))


def get_tensor_shapes(weights: Mapping[str, object]) -> dict[str, list[int]]:
    """Return the shape of each tensor in a state dict."""
    return {name: list(tensor.shape) for name, tensor in weights.items() if isinstance(tensor, Tensor)}


def find_pickling_error(attributes: Mapping[str, Any]) -> TypeError | None:
    """Return an error that names the first attribute that cannot be pickled, if there is one."""
    for name, value in attributes.items():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            return TypeError(
                f"The model cannot be saved, because its attribute {name!r} cannot be pickled ({error}). "
                f"Pass exclude=[{name!r}] to save, or list it in _excluded_save_params. Any earlier file is unchanged."
            )
    return None
