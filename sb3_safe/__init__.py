"""Drop-in Stable-Baselines3 algorithms that train faster and survive numerical faults.

The names are those of :mod:`sb3_safe.api`. It is loaded on first use, so that a command need not wait for torch.
"""

import importlib

from sb3_safe.core.version import __version__ as __version__


def __getattr__(name: str) -> object:
    api = importlib.import_module("sb3_safe.api")
    if name in (*api.__all__, "__all__"):
        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *importlib.import_module("sb3_safe.api").__all__]
