"""``set_training_mode`` walks every module, several times per env step. This sets the same flags directly."""

from __future__ import annotations

from collections.abc import Callable
from operator import contains

from stable_baselines3.common.policies import BasePolicy

from sb3_safe.compat import torch_internals
from sb3_safe.compat.patching import has_unmodified_methods

_METHOD_NAMES = ("train", "set_training_mode")


class ModeSwitch:
    """Replaces one policy's ``set_training_mode``, for as long as no module has its own code for it.

    :param policy: The policy
    """

    def __init__(self, policy: BasePolicy) -> None:
        self._policy = policy
        # Each module's dict of children, and copies of those from the last inspection.
        self._children: list[dict[str, object]] = []
        self._known_children: list[dict[str, object]] | None = None
        # The attribute dicts of the modules whose flag follows the mode, or None if SB3's code has to run.
        self._module_dicts: list[dict[str, object]] | None = None

    def __call__(self, set_training_mode: Callable[[bool], None], mode: bool) -> None:
        """Do what ``set_training_mode(mode)`` does.

        :param set_training_mode: The policy's own method
        :param mode: True for training, False for evaluation
        """
        if self._children != self._known_children or self._read_code() != self._code:
            self._inspect_modules(set_training_mode)
        module_dicts = self._module_dicts
        if module_dicts is None or type(mode) is not bool or any(map(contains, *self._possible_overrides)):
            return set_training_mode(mode)
        for attributes in module_dicts:
            attributes["training"] = mode

    def _read_code(self) -> list[object]:
        return [*map(type, self._modules), *map(getattr, self._classes, self._names)]

    def _inspect_modules(self, set_training_mode: Callable[[bool], None]) -> None:
        modules = self._modules = list(self._policy.modules())
        # The empty dicts too, since a parametrization adds a child to a leaf module.
        children = (torch_internals.get_module_dicts(module)[0] for module in modules)
        self._children = [table for table in children if isinstance(table, dict)]
        self._known_children = list(map(dict.copy, self._children))
        methods = [(module, name) for module in modules for name in _METHOD_NAMES if hasattr(type(module), name)]
        self._classes, self._names = zip(*{(type(module), name) for module, name in methods}, strict=True)
        # The policy's own set_training_mode may be a patch that calls this object.
        methods.remove((self._policy, "set_training_mode"))
        self._possible_overrides = [vars(module) for module, _ in methods], [name for _, name in methods]
        self._code, self._module_dicts = self._read_code(), None
        # A scripted or compiled module keeps its flag elsewhere.
        if all(
            has_unmodified_methods(module, *_METHOD_NAMES, "__setattr__") and "training" in vars(module)
            for module in modules
        ):
            set_training_mode(True)
            training_modules = [module for module in modules if module.training]
            set_training_mode(False)
            self._module_dicts = [vars(module) for module in training_modules if not module.training]
