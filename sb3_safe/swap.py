"""Replaces the algorithm classes of SB3 and sb3-contrib with the Safe classes."""

from __future__ import annotations

import sys

from sb3_safe.api import ALGORITHMS
from sb3_safe.compat.library_code import SB3_PACKAGES, get_sb3_parent


def swap_classes() -> None:
    """Rebind each algorithm's name in every module of the two libraries."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in SB3_PACKAGES]
    for cls in ALGORITHMS:
        original = get_sb3_parent(cls)
        for module in modules:
            if vars(module).get(original.__name__) is original:
                setattr(module, original.__name__, cls)
