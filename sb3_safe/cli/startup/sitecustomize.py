"""Under ``python -m sb3_safe run``, the interpreter and each worker that it spawns import this at startup.

Nothing is imported until the program imports SB3, so it can first set variables such as ``CUDA_VISIBLE_DEVICES``.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_STARTUP_DIRECTORY = os.path.dirname(__file__)
# Allows running from a clone that is not installed.
_PACKAGE_PARENT = os.path.abspath(os.path.join(_STARTUP_DIRECTORY, "..", "..", ".."))


class _ImportHook:
    """Intercepts the first import of any of the three packages, which import each other, and loads them all."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in ("stable_baselines3", "sb3_contrib", "sb3_safe"):
            return None
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None) or PathFinder.find_spec(name, [_PACKAGE_PARENT])
        if spec:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.meta_path.remove(self)
        del sys.modules[placeholder.__name__]
        if not importlib.util.find_spec("sb3_safe"):
            sys.path.append(_PACKAGE_PARENT)
        importlib.import_module("sb3_safe.swap").swap_classes()


def _import_shadowed_sitecustomize() -> None:
    """Import the ``sitecustomize`` that this file shadows, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _STARTUP_DIRECTORY]
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # The program may start the Python of another environment, which gets no hook.
    if os.environ.get("SB3_SAFE_PREFIX") == sys.prefix:
        sys.meta_path.insert(0, _ImportHook())
    _import_shadowed_sitecustomize()
