"""Detects, in the env's process, that MuJoCo has silently reset its state after a numerical instability."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from sb3_safe.core.types import Env, EnvStep

# An env, or its worker, reports a fault that its outputs do not show as ``info[FAULT_REPORT] = (kind, state)``.
FAULT_REPORT = "sb3_safe.fault"

_WARNINGS = {"mjWARN_BADQPOS": "qpos", "mjWARN_BADQVEL": "qvel", "mjWARN_BADQACC": "qacc", "mjWARN_BADCTRL": "ctrl"}


def uses_mujoco(env: Env) -> bool:
    """Return whether the env keeps a MuJoCo simulation in ``data``, as Gymnasium's do.

    :param env: An env, with or without wrappers
    """
    mujoco = sys.modules.get("mujoco")
    return mujoco is not None and isinstance(getattr(env.unwrapped, "data", None), mujoco.MjData)


def step_with_physics_check(simulator: Any, step: Callable[..., EnvStep], *args: object, **kwargs: object) -> EnvStep:
    """Call an env's ``step``, and add a report to its ``info`` if the simulation became unstable.

    :param simulator: The unwrapped env, which has the MuJoCo simulation in ``data``
    :param step: The method, which gets the remaining arguments
    """
    data = simulator.data
    counters = data.warning.number
    previous_counters, start_time = counters.tobytes(), data.time
    result = step(*args, **kwargs)
    # The reset also clears the counters, so a second instability can leave them unchanged. It always resets data.time.
    if counters.tobytes() == previous_counters and data.time > start_time:
        return result
    for warning, quantity in _WARNINGS.items():
        index = int(getattr(sys.modules["mujoco"].mjtWarning, warning))
        if counters[index]:
            state = f"blew up (MuJoCo found a NaN, infinite or huge {quantity}[{data.warning[index].lastinfo}])"
            return (*result[:4], {**result[4], FAULT_REPORT: ("physics", state)})
    return result
