"""Decides which stored call of ``learn`` a new call is, and whether its checkpoint may replace the model.

A checkpoint may replace a model only if it descends from that model, and is not behind it.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from sb3_safe.checkpoint.atomic import write_atomically
from sb3_safe.checkpoint.resume.checksums import UNKNOWN
from sb3_safe.checkpoint.resume.migrations import matches_legacy_value
from sb3_safe.checkpoint.store import Checkpoint, CheckpointStore, Run

# The keys are start and end, which are timesteps, and start_weights and end_weights, which are checksums or None.
CallRecord = dict[str, Any]

# The entry among a manifest's attributes that lists the callbacks. The attempts of an unfinished run may differ in it.
CALLBACK_NAMES = "the list of callbacks"

_START_MARKER = ".begun.json"
_GENERATED_ID_PREFIX = "auto-"
_ROUNDING_TOLERANCE = 1e-5
# The entries of a manifest that identify the start of a call. They are kept when the call is resumed.
_ORIGIN_KEYS = ("start", "start_weights", "initial_projection")


class Request(NamedTuple):
    """A call of ``learn``, as the script has made it.

    :ivar run: The manifest that it would have in an empty directory. ``run_id`` is None unless the script gave one.
    :ivar passed_calls: The calls that this process has passed, by training or by restoring them
    :ivar is_placeholder: Whether the previous call was skipped without restoring its weights
    :ivar retry_timesteps: If it repeats a call that raised an exception, the timestep that this had reached
    """

    run: Run
    passed_calls: list[CallRecord]
    is_placeholder: bool
    retry_timesteps: int | None


@dataclass
class Plan:
    """What a call of ``learn`` has to do.

    :ivar run: The entries of its manifests that do not change during the call
    :ivar source: The checkpoint to restore
    :ivar finished: The call's record, if there is nothing left to train
    :ivar is_superseded: Whether the directory holds a later call
    :ivar changed_names: The settings for which the script's value replaces the checkpoint's
    :ivar stopping_callbacks: The callbacks that stopped the last call, if that has yet to continue
    :ivar differences: What to warn about
    :ivar tensorboard: The TensorBoard directory of an attempt that ended before its first checkpoint
    """

    run: Run
    source: Checkpoint | None = None
    finished: CallRecord | None = None
    is_superseded: bool = False
    changed_names: set[str] = field(default_factory=set)
    stopping_callbacks: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    tensorboard: str | None = None


def write_start_marker(directory: Path, earlier_calls: list[CallRecord], tensorboard: str | None) -> None:
    """Record that a call without a checkpoint has started, and thereby that ``earlier_calls`` have ended."""
    if earlier_calls or tensorboard:
        marker = {"ends": [call["end"] for call in earlier_calls], "tensorboard": tensorboard}
        write_atomically(directory / _START_MARKER, json.dumps(marker).encode())
    else:
        delete_start_marker(directory)


def delete_start_marker(directory: Path) -> None:
    """Undo :func:`write_start_marker`."""
    with suppress(OSError):
        (directory / _START_MARKER).unlink()


def create_plan(store: CheckpointStore, newest: Checkpoint | None, request: Request) -> Plan:
    """Compare a call with the directory.

    :raises ValueError: If the directory holds another run
    """
    return _Planner(store, newest, request).create_plan()


class _Planner:
    def __init__(self, store: CheckpointStore, newest: Checkpoint | None, request: Request) -> None:
        self._store, self._newest, self._request = store, newest, request
        self._step_count = request.run["total"] - request.run["start"]
        self._marker: dict[str, Any] = {"ends": [], "tensorboard": None}
        with suppress(OSError, ValueError):
            self._marker = json.loads((store.directory / _START_MARKER).read_bytes())
        self._calls: list[CallRecord] = []
        self._has_later_call = False
        if newest is not None:
            stored, later_ends = newest.run, self._marker["ends"][newest.run["call_index"] :]
            end = stored["stop"]["timesteps"] if stored["stop"] else stored["timesteps"]
            # A marker that is behind the checkpoint is from before the call was extended.
            self._has_later_call = bool(later_ends) and later_ends[0] >= end
            last_call = {"start": stored["start"], "end": later_ends[0] if self._has_later_call else end}
            last_call |= {"start_weights": stored["start_weights"], "end_weights": stored["weights"]}
            self._calls = [*stored["earlier_calls"], last_call]

    def create_plan(self) -> Plan:
        run, passed_calls = self._request.run, self._request.passed_calls
        stored = self._newest.run if self._newest else {"run_id": None, "drifted": [], "accepted": []}
        given_id, stored_id = run["run_id"], stored["run_id"]
        if given_id and stored_id and given_id != stored_id and not stored_id.startswith(_GENERATED_ID_PREFIX):
            self._raise_mismatch(
                [f"run_id was {stored_id!r} and is now {given_id!r}"], self._newest, suggest_run_id=False
            )
        index = self._find_call_index()
        earlier_calls = [*self._calls[:index], *passed_calls[len(self._calls) : index]]
        if index >= len(self._calls):
            # The last stored call may have continued in this process after its checkpoint.
            earlier_calls[: len(passed_calls)] = passed_calls
        plan = Plan({**run, "call_index": index, "earlier_calls": earlier_calls})
        plan.run["run_id"] = given_id or stored_id or _GENERATED_ID_PREFIX + run["start_weights"]
        plan.run |= {key: sorted({*run[key], *stored[key]}) for key in ("drifted", "accepted")}
        is_retry = self._request.retry_timesteps is not None
        # A retry keeps the model in memory if training has changed it since the checkpoint.
        if index < len(self._calls) and not (is_retry and self._calls[index]["end_weights"] != run["weights"]):
            self._plan_stored_call(plan, index)
        elif self._marker["ends"] == [call["end"] for call in earlier_calls]:
            plan.tensorboard = self._marker["tensorboard"]
        return plan

    def _find_call_index(self) -> int:
        """Identify the call by the model's weights. A script that loads what it has saved may skip calls."""
        request, run, calls = self._request, self._request.run, self._calls
        passed_count = len(request.passed_calls)
        if request.is_placeholder or request.retry_timesteps is not None or passed_count >= len(calls):
            return passed_count
        # Formats 1 and 2 have no checksums, so only the timestep of a loaded model identifies a call.
        checksums = (run["weights"], None) if passed_count == 0 and run["start"] > 0 else (run["weights"],)
        for index in range(passed_count, len(calls)):
            if calls[index]["start_weights"] in checksums and calls[index]["start"] == run["start"]:
                return index
            if calls[index]["start_weights"] is None and passed_count > 0:
                return passed_count
        assert self._newest is not None
        if calls[-1]["end_weights"] != run["weights"]:
            return passed_count
        # The model is the newest checkpoint's own. A request for all or the rest of its timesteps continues that call.
        total = self._newest.run["total"]
        step_count = total - calls[-1]["start"]
        if self._has_last_call_ended(total) or not (step_count == self._step_count or total == run["total"]):
            return len(calls)
        self._step_count = step_count
        return len(calls) - 1

    def _has_last_call_ended(self, total: float) -> bool:
        assert self._newest is not None
        stored = self._newest.run
        ended_early = (stored["goal_met"] or self._has_later_call) and stored["total"] == total
        return bool(stored["timesteps"] >= total or ended_early)

    def _plan_stored_call(self, plan: Plan, index: int) -> None:
        newest, run, record = self._newest, self._request.run, self._calls[index]
        assert newest is not None
        plan.is_superseded = index < len(self._calls) - 1
        source = plan.source = self._store.get_archive(index) if plan.is_superseded else newest
        stored = (source or newest).run
        start = stored["start"] if source else record["start"]
        plan.run |= {"start": start, "total": start + self._step_count}
        if source and stored["start_weights"]:
            plan.run |= {key: stored[key] for key in _ORIGIN_KEYS}
        has_last_call_ended = self._has_last_call_ended(
            newest.run["total"] if plan.is_superseded else plan.run["total"]
        )
        if plan.is_superseded or has_last_call_ended:
            plan.finished = record
        if newest.run["stop"] and not has_last_call_ended:
            plan.stopping_callbacks = newest.run["stop"]["callbacks"]
        is_run_finished = has_last_call_ended and not self._has_later_call

        is_identified = run["run_id"] is not None and run["run_id"] == newest.run["run_id"]
        incompatible = self._find_differences(stored, "identity", ["seed"] if is_identified else [])
        if incompatible:
            self._raise_mismatch(
                list(incompatible.values()), source or newest, suggest_run_id=set(incompatible) == {"seed"}
            )
        if source is None:
            return

        # After the first call, a value that training changes says nothing about the script.
        drifted = plan.run["drifted"]
        changed = self._find_differences(stored, "settings", drifted if index else [])
        stored_step_count = stored["total"] - start
        is_extension = self._step_count > stored_step_count and not plan.is_superseded
        if plan.finished and self._step_count != stored_step_count and not is_extension:
            step_counts = f"was {stored_step_count:,.0f} and is now {self._step_count:,.0f}"
            changed["total_timesteps"] = f"total_timesteps {step_counts}"
        plan.changed_names = {name for name, difference in changed.items() if UNKNOWN not in difference}
        differences = list(changed.values())
        if not is_identified:
            skipped_names = drifted if index else []
            if not is_run_finished:
                skipped_names = [*drifted, CALLBACK_NAMES]
            differences += self._find_differences(stored, "attributes", skipped_names).values()
        plan.differences = [each for each in differences if each not in plan.run["accepted"]]
        if plan.finished and not is_run_finished:
            plan.run["accepted"] = sorted(
                {*plan.run["accepted"], *(each for each in differences if UNKNOWN not in each)}
            )
        plan.differences += self._check_lineage(source, record, is_identified, "policy_kwargs" in changed)
        if plan.differences and plan.finished and is_run_finished and not is_identified:
            self._raise_mismatch(plan.differences, newest, suggest_run_id=True)

    def _check_lineage(
        self, source: Checkpoint, record: CallRecord, is_identified: bool, has_other_initialization: bool
    ) -> list[str]:
        """Refuse a checkpoint that would discard training, and name a difference between random initial weights."""
        request, run, stored = self._request, self._request.run, source.run
        if request.is_placeholder or request.retry_timesteps is not None:
            return []
        if record["end_weights"] == run["weights"] != stored["start_weights"]:
            return []
        projections = stored["initial_projection"], run["initial_projection"]
        are_untrained = None not in projections
        is_same_model = stored["start_weights"] == run["weights"] or (
            are_untrained and np.allclose(*projections, rtol=0, atol=_ROUNDING_TOLERANCE * projections[0][0])
        )
        if run["update_count"] > stored["update_count"] or run["start"] > record["end"]:
            progress = f"{run['update_count']:,} updates and {run['start']:,} timesteps"
            stored_progress = f"{stored['update_count']:,} and {record['end']:,}"
            self._raise_mismatch(
                [f"the model has {progress}, and the checkpoint only {stored_progress}"], source, False
            )
        if is_identified or (is_same_model and run["start"] == stored["start"]):
            return []
        if is_same_model:
            return [f"the call started at timestep {stored['start']:,} and now starts at {run['start']:,}"]
        is_unseeded = run["identity"]["seed"] is None
        if stored["start_weights"] is None:
            # Formats 1 and 2 did not record them.
            may_differ = (is_unseeded or run["update_count"]) and not stored["call_index"] and run["run_id"] is None
            return ["the initial weights may differ, since no seed determines them"] if may_differ else []
        if not (are_untrained and (is_unseeded or has_other_initialization)):
            self._raise_mismatch(["the checkpoint was trained from other weights than the model's"], source, True)
        return ["the initial weights differ" + (", and the model has no seed" if is_unseeded else "")]

    def _find_differences(self, stored: Run, section: str, skipped_names: list[str]) -> dict[str, str]:
        """Describe each entry of a manifest's ``section`` that is not shown to be equal."""
        differences, has_run_id = {}, self._request.run["run_id"] is not None
        for name, value in self._request.run[section].items():
            if name in skipped_names or name not in stored[section]:
                continue
            stored_value = stored[section][name]
            if stored["run_id"] is None and matches_legacy_value(stored_value, value, has_run_id):
                continue
            if stored_value != value:
                differences[name] = f"{name} was {stored_value} and is now {value}"
            elif UNKNOWN in str(value):
                differences[name] = f"{name} is {value}"
        return differences

    def _raise_mismatch(self, reasons: list[str], checkpoint: Checkpoint | None, suggest_run_id: bool) -> NoReturn:
        assert self._newest is not None and checkpoint is not None
        if not (model_path := checkpoint.path / "model.zip").exists():
            model_path = self._newest.path / "model.zip"
        remedy = "Pass another folder"
        if suggest_run_id:
            stored_id = self._newest.run["run_id"]
            remedy += f", or {f'run_id={stored_id!r}' if stored_id else 'a run_id'} if it is the same run"
        raise ValueError(
            f"folder='{self._store.directory}' holds another run: {'; '.join(reasons)}. "
            f"Nothing was changed, and that run's model is {model_path}. {remedy}."
        )
