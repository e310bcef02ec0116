"""Reading the spaces of the ``gym`` package, which SB3 1.x saved, as Gymnasium's. ``gym`` need not be installed."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces


class _GymSpace:
    """Receives the pickled attributes of a ``gym`` space. Each subclass has the name of one of its classes."""


class _RandomState:
    """Receives the random state of a ``gym`` space, which is discarded."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    @classmethod
    def _generator_ctor(cls, *_: object) -> _RandomState:
        return cls()


_SPACE_CLASSES = {
    name: type(name, (_GymSpace,), {}) for name in ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict")
}


def is_gym_space(pickled: bytes) -> bool:
    """Return whether a pickle refers to a space of the ``gym`` package."""
    return b"gym.spaces." in pickled


def find_substitute(module: str, name: str) -> type | None:
    """Return the class that replaces a global in the pickle of a ``gym`` space, or None to import it as usual."""
    if module.startswith("gym.spaces."):
        return _SPACE_CLASSES.get(name)
    return _RandomState if module.startswith(("gym.utils.seeding", "numpy.random")) else None


def convert_gym_space(space: Any) -> Any:
    """Return the Gymnasium space for an object that was unpickled with :func:`find_substitute`."""
    if not isinstance(space, _GymSpace):
        return space
    state = vars(space)
    match type(space).__name__:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=state["dtype"])
        case "Discrete":
            return spaces.Discrete(state["n"], start=state.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
    # A list of pairs keeps the order of the keys, on which the features extractor's weights depend.
    return spaces.Dict([(key, convert_gym_space(item)) for key, item in state["spaces"].items()])
