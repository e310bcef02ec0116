"""Converts the manifest and the state of checkpoints in earlier formats to the current format."""

from __future__ import annotations

import json
import re
import sys
import zipfile
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from sb3_safe.core.types import StateDict

FORMAT_VERSION = 3
_JSON_SCALARS = (bool, int, float, str, type(None))
# What formats 1 and 2 stored in place of data, objects and paths.
_PLACEHOLDERS = ("...", "a path")


def read_model_data(checkpoint_path: Path) -> dict[str, Any]:
    """Return the ``data`` entry of a checkpoint's zip, with its pickles still encoded."""
    with zipfile.ZipFile(checkpoint_path / "model.zip") as archive:
        return json.loads(archive.read("data"))  # type: ignore[no-any-return]


def migrate_run(run: dict[str, Any], version: int, checkpoint_path: Path) -> dict[str, Any]:
    """Return a manifest's ``run`` in the current format. What was not recorded is None, and so is ``run_id``."""
    if version == 1:
        run = _migrate_run_from_1(run)
    if version <= 2:
        run = _migrate_run_from_2(run, read_model_data(checkpoint_path)["_n_updates"])
    return run


def _migrate_run_from_1(run: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has the start of each call, and the scalar settings of the first. The env's name is from ``str``."""
    identity, (*earlier_starts, start) = dict(run["identity"]), run["starts"]
    settings = {} if earlier_starts else {name: value for name, value in run["settings"].items() if value != "..."}
    if re.fullmatch(r"[\w/.:-]+", env_name := identity.pop("env")):
        settings["env"] = env_name
    unchanged = {name: run[name] for name in ("timesteps", "total", "goal_met")}
    added = {"start": start, "ends": run["starts"][1:], "drifted": [], "accepted": [], "logs": {}}
    return {**unchanged, **added, "identity": identity, "settings": settings}


def _migrate_run_from_2(run: dict[str, Any], update_count: int) -> dict[str, Any]:
    """Format 2 has the end of each call, and a checksum of the first call's weights if they were trained."""
    settings = dict(run["settings"])
    start_weights = settings.pop("the checksum of the first weights", None)
    earlier_calls = [
        {"start": start, "end": end, "start_weights": None, "end_weights": None}
        for start, end in pairwise([0, *run["ends"]])
    ]
    return {
        **{name: value for name, value in run.items() if name != "ends"},
        "run_id": None,
        "call_index": len(earlier_calls),
        "earlier_calls": earlier_calls,
        "start_weights": start_weights,
        "initial_projection": None,
        "weights": None,
        "update_count": update_count,
        "stop": None,
        "settings": settings,
        "attributes": {},
    }


def matches_legacy_value(stored: Any, current: Any, trust_placeholders: bool) -> bool:
    """Compare a setting of format 1 or 2, which described less of each value, with its current description.

    :param trust_placeholders: Whether data, objects and paths, which were not recorded, count as equal
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(matches_legacy_value(value, current.get(key), trust_placeholders) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return all(matches_legacy_value(*pair, trust_placeholders) for pair in zip(stored, current, strict=True))
    if stored in _PLACEHOLDERS:
        return trust_placeholders
    # A function was described by its name alone.
    return bool(stored == current) or str(current).startswith(f"{stored} with checksum ")


def migrate_state(state: StateDict, model_data: Mapping[str, object], model_attributes: Mapping[str, object]) -> None:
    """Update the content of ``state.pkl`` in place.

    :param model_data: The ``data`` entry of the checkpoint's zip
    :param model_attributes: Those of the model that is being restored
    """
    if "attributes" not in state:
        # Format 1 does not record what training has changed, so every scalar in the zip is restored.
        scalars = {
            name: value
            for name, value in model_data.items()
            if isinstance(value, _JSON_SCALARS)
            and (value is not None or isinstance(model_attributes.get(name), _JSON_SCALARS))
        }
        learning_rate = model_attributes["learning_rate"]
        schedules = [] if scalars.get("learning_rate", learning_rate) == learning_rate else ["lr_schedule"]
        state |= {"attributes": {"model": scalars, **state["callbacks"]}, "envs": [], "pending_counts": {}}
        # The schedule of a constant learning rate contains no code, so any Python version can load it.
        state |= {"clocks": [0, 0], "schedules": schedules, "python": sys.version_info[:2]}
    added_in_3: StateDict = {
        "final_attributes": None,
        "rebound": [],
        "unrestorable": [],
        "normalizers": {},
        "extra_log_rows": 0,
    }
    state |= added_in_3 | state
