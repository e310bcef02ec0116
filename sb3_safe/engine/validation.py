"""Notices when an assumption of a captured graph no longer holds."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter, getitem, is_
from types import ModuleType
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution
from torch import Tensor, nn

from sb3_safe.compat import torch_internals
from sb3_safe.compat.library_code import is_defined_in
from sb3_safe.compat.patching import get_unpatched_attributes
from sb3_safe.core.trees import find_instances
from sb3_safe.engine.observer import CodeTracer, is_plain_tensor
from sb3_safe.engine.plan import STATE_ATTRIBUTES, CapturePlan, describe_class

_get_requires_grad = attrgetter("requires_grad")
Table = Mapping[Any, object]
PartialDict = tuple[Table, Callable[[str], bool]]


class CacheValidator:
    """Watches the captured modules, and the optimizers if the graph relies on them.

    :param plan: Names the modules and the optimizers
    :param watches_optimizers: Whether the optimizers are unmodified, and have to stay so
    :param get_settings: Returns those global settings of torch that a compiled graph no longer follows
    :ivar parameters: The weights of the captured modules, if the function takes gradients
    """

    def __init__(self, plan: CapturePlan, watches_optimizers: bool, get_settings: Callable[[], Hashable]) -> None:
        self._get_settings, self._settings = get_settings, get_settings()
        self._plan, dependencies = plan, plan.dependencies
        optimizers = dependencies.optimizers if watches_optimizers else ()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._owners = [*plan.captured, *plan.distributions, *optimizers]
        self._types = list(map(type, self._owners))

        self._dicts = [*map(vars, (*plan.captured, *optimizers)), *_get_class_dicts(map(type, optimizers))]
        self._dicts += [each for module in plan.captured for each in torch_internals.get_module_dicts(module) if each]
        self._dicts += [each for optimizer in optimizers for each in (optimizer.state, *optimizer.state.values())]
        self._partial_dicts: list[PartialDict] = [
            *((vars(each), lambda name: name not in STATE_ATTRIBUTES) for each in plan.distributions),
            *((group, lambda name: name not in ("params", "lr")) for group in groups),
        ]
        self._snapshot = _DictSnapshot(self._dicts, self._partial_dicts)

        hooks = [
            *map(torch_internals.get_module_hooks, plan.captured),
            *map(torch_internals.get_step_hooks, optimizers),
        ]
        registries = [*torch_internals.GLOBAL_MODULE_HOOKS, *chain(*hooks)]
        # Only the policy itself can have a hook here, which a graph of one of its methods never fires.
        self._empty_dicts = [each for each in registries if not each]
        self._lists = [each for module in plan.captured for each in vars(module).values() if _is_module_list(each)]
        self._lists += [*(group["params"] for group in groups), *(each.param_groups for each in optimizers)]
        # Kept alive, so that no other object gets the id of one.
        self._list_items = list(chain(*self._lists))
        own = (parameter for module in plan.captured for parameter in module.parameters(recurse=False))
        self.parameters = list(dict.fromkeys([*own, *dependencies.tensors])) if dependencies.optimizers else []
        self._training_state = self._get_training_state()
        self._optimizer_state = set(find_instances([list(each.state.values()) for each in optimizers], Tensor))
        self._watch_tensors([])

    def is_valid(self) -> bool:
        """Return whether a launch of the graph would still do what a call of the function does."""
        return (
            self._snapshot.is_unchanged()
            and not any(self._empty_dicts)
            and self._get_settings() == self._settings
            and list(map(type, self._owners)) == self._types
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(Tensor.is_set_to, self._shaped_tensors, self._aliases))
            and (not (self.parameters or self._lists) or self._get_training_state() == self._training_state)
        )

    def add_observation(self, tracer: CodeTracer, storages: set[th.UntypedStorage]) -> str:
        """Also watch the code that a call ran and the tensors that it read. Return why that is impossible, if it is.

        :param tracer: It has traced the call
        :param storages: The memory that the call read, apart from its inputs and what it computed
        """
        if not self.is_valid():
            return "a module or an optimizer changes on each call"
        watched_ids = set(map(id, self._owners))
        for owner in tracer.owners.values():
            if isinstance(owner, (nn.Module, Distribution)) and id(owner) not in watched_ids:
                return f"SB3 calls a method of {describe_class(type(owner))} other than forward"
        candidates = filter(is_plain_tensor, [*self._snapshot.get_tensors(), *self._plan.dependencies.tensors])
        tensors = [tensor for tensor in dict.fromkeys(candidates) if tensor.untyped_storage() in storages]
        if storages - {tensor.untyped_storage() for tensor in tensors}:
            return "it reads a tensor that belongs to none of the captured modules"
        if self.parameters and not set(filter(_get_requires_grad, tensors)) <= set(self.parameters):
            return "a tensor that is not a parameter requires a gradient"
        self._watch_tensors(tensors)
        self._snapshot = _DictSnapshot(self._dicts, [*self._partial_dicts, *self._iterate_code_dicts(tracer)])
        return ""

    def _watch_tensors(self, tensors: list[Tensor]) -> None:
        self._tensors, self._addresses = tensors, list(map(Tensor.data_ptr, tensors))
        # An optimizer's state has the layout of its weight.
        self._shaped_tensors = [tensor for tensor in tensors if tensor not in self._optimizer_state]
        # An alias keeps the shape and the strides, whatever is assigned to the tensor's ``data``.
        self._aliases = [tensor.detach() for tensor in self._shaped_tensors]

    def _iterate_code_dicts(self, tracer: CodeTracer) -> Iterator[PartialDict]:
        """Yield the classes and the modules in which the traced functions looked names up, with those names."""
        attribute_names, global_names, namespaces = {"__call__"}, defaultdict[int, set[str]](set), {}
        for code, function_globals in tracer.functions.items():
            attribute_names.update(code.co_names, [code.co_name])
            values = map(function_globals.get, code.co_names)
            for namespace in (function_globals, *(vars(each) for each in values if isinstance(each, ModuleType))):
                namespaces[id(namespace)] = namespace
                global_names[id(namespace)].update(code.co_names)
        attribute_names.discard(torch_internals.VALIDATE_ARGS)
        classes = map(type, (*self._plan.captured, *self._plan.distributions, *tracer.owners.values()))
        for class_dict in _get_class_dicts(classes):
            yield class_dict, attribute_names.__contains__
        for key, namespace in namespaces.items():
            if not global_names[key].isdisjoint(namespace):
                yield namespace, global_names[key].__contains__

    def _get_training_state(self) -> tuple[object, ...]:
        has_hooks = bool(torch_internals.get_tensor_hooks(self.parameters))
        return has_hooks, list(map(_get_requires_grad, self.parameters)), list(map(id, chain(*self._lists)))


def _is_module_list(value: object) -> bool:
    """SB3's critics keep their Q-networks in a plain list too."""
    return type(value) is list and any(isinstance(item, nn.Module) for item in value)


class _DictSnapshot:
    """The contents of some dicts. It is compared before every launch of a graph, so all its loops run in C.

    :param dicts: Dicts that are compared in full
    :param partial_dicts: Dicts of which only some keys are compared, each with a predicate for those keys
    """

    def __init__(self, dicts: Iterable[Table], partial_dicts: Iterable[PartialDict]) -> None:
        # Equality is quickest, but means something else for a tensor.
        self._plain: list[Table] = []
        self._views = []
        for table in {id(table): table for table in dicts}.values():
            if any(isinstance(item, Tensor) for item in chain(table, table.values())):
                self._views.append(table.values())
            else:
                self._plain.append(table)
        self._partial_dicts = list(partial_dicts)
        self._sized = [*self._views, *(table for table, _ in self._partial_dicts)]
        self._values = list(chain.from_iterable(self._views))
        self._take_snapshot()
        self._unpatched_contents = self._get_unpatched_contents()

    def _take_snapshot(self) -> None:
        self._copies, self._lengths = list(map(dict, self._plain)), list(map(len, self._sized))
        entries = [(table, name) for table, is_watched in self._partial_dicts for name in filter(is_watched, table)]
        self._owners, self._names = [table for table, _ in entries], [name for _, name in entries]
        self._entries = list(map(getitem, self._owners, self._names))

    def _get_unpatched_contents(self) -> list[object]:
        dicts = [
            *self._plain,
            *({name: table[name] for name in filter(is_watched, table)} for table, is_watched in self._partial_dicts),
        ]
        return [*map(get_unpatched_attributes, dicts), *map(len, self._views)]

    def get_tensors(self) -> list[Tensor]:
        """Return the tensors that the dicts hold."""
        return [value for value in self._values if isinstance(value, Tensor)]

    def is_unchanged(self) -> bool:
        """Return whether each holds what it did, our own patches aside."""
        try:
            if not self._equals_snapshot():
                if self._get_unpatched_contents() != self._unpatched_contents:
                    return False
                self._take_snapshot()
        except (RuntimeError, ValueError):
            # An array has replaced something else.
            return False
        return all(map(is_, chain.from_iterable(self._views), self._values))

    def _equals_snapshot(self) -> bool:
        try:
            same = self._plain == self._copies and list(map(len, self._sized)) == self._lengths
            return same and list(map(getitem, self._owners, self._names)) == self._entries
        except KeyError:
            return False


def _get_class_dicts(classes: Iterable[type]) -> list[Table]:
    """Return the attributes of some classes and of their bases."""
    bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    return [vars(base) for base in bases if not is_defined_in(base, sys.stdlib_module_names)]
