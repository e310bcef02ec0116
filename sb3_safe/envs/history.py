"""What the parent records about an env, so that a replacement can continue from it."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import CloudpickleWrapper

from sb3_safe.core.env_restart import STATE_DICT_HOOK, RestartHook
from sb3_safe.envs.worker import BuildResult, MonitorLogs, Query

# The env_method calls that SB3 and this package make. A replacement env does not need them.
_STATELESS_METHODS = {"reset", "action_masks", "compute_reward", "state_dict", "get_wrapper_attr", "__setattr__"}
_INTERNAL_METHOD_PREFIX = "_sb3_safe"
_LOAD_STATE_DICT = ("env_method", "load_state_dict")


class EnvHistory:
    """The seeds, assignments, state and log files of one env index.

    :ivar build_result: That of the current env
    """

    def __init__(self) -> None:
        self.seed_sequence = np.random.SeedSequence()
        self.build_result = BuildResult({}, [])
        self._queries: dict[Hashable, Query] = {}
        self._unrepeatable_methods: set[str] = set()

    def draw_seed(self) -> int:
        """Return a new seed, derived from the last one that the user gave."""
        return int(self.seed_sequence.spawn(1)[0].generate_state(1)[0] >> 1)

    def read_monitor_logs(self) -> MonitorLogs:
        """Read the files that constructing a replacement will truncate."""
        logs = {}
        for path, start_time in self.build_result.monitor_start_times.items():
            with suppress(FileNotFoundError):
                logs[path] = start_time, Path(path).read_bytes()
        return logs

    def get_restart_queries(self) -> list[Query]:
        """Return the queries that initialize a replacement, in the order in which they were recorded."""
        return list(self._queries.values())

    def record_query(self, query: Query, result: Any) -> None:
        """Record the effect of a query that has succeeded."""
        match query:
            case "set_attr", (name, _):
                self._set_query(("set_attr", name), query)
            case "env_method", ("set_wrapper_attr", (name, _), _):
                self._set_query(("set_wrapper_attr", name), query)
            case "env_method", ("load_state_dict", _, _):
                self._set_query(_LOAD_STATE_DICT, deepcopy(query))
            case "env_method", ("state_dict", (), kwargs) if self.build_result.stateful_class_names and not kwargs:
                self._set_query(_LOAD_STATE_DICT, ("env_method", ("load_state_dict", (deepcopy(result),), {})))
            case "env_method", (name, _, _):
                if name not in _STATELESS_METHODS and not name.startswith(_INTERNAL_METHOD_PREFIX):
                    self._unrepeatable_methods.add(name)

    def set_hook(self, key: str, function: RestartHook, argument: object) -> None:
        """Record a hook of ``set_restart_hook``."""
        self._set_query(key, ("restart_hook", (CloudpickleWrapper(function), argument)))

    def remove_hook(self, key: str) -> None:
        """Remove a hook, if it exists."""
        self._queries.pop(key, None)

    def _set_query(self, key: Hashable, query: Query) -> None:
        """Move ``key`` to the end, so that the newer of an assignment and a ``state_dict`` takes precedence."""
        self._queries.pop(key, None)
        self._queries[key] = query

    def record_restart(self) -> list[str]:
        """Return one sentence for each kind of state that a restart loses."""
        losses = []
        if self._unrepeatable_methods:
            names = ", ".join(sorted(self._unrepeatable_methods))
            losses.append(f"The restart did not repeat these calls of env_method, so make them again: {names}.")
            self._unrepeatable_methods.clear()
        class_names = self.build_result.stateful_class_names
        # env_method reaches only the outermost layer that has the method.
        restored_count = (
            len(class_names) if STATE_DICT_HOOK in self._queries else int(_LOAD_STATE_DICT in self._queries)
        )
        if restored := ", ".join(class_names[:restored_count]):
            losses.append(f"The last state_dict of {restored} was loaded. Changes since it was taken are lost.")
        if unrestored := ", ".join(class_names[restored_count:]):
            losses.append(
                f"No state_dict of {unrestored} had been taken, so it has its initial state. "
                "AutoResumeCallback takes one for each checkpoint."
            )
        return losses
