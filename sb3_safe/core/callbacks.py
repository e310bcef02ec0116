"""Traversal of nested callbacks."""

from __future__ import annotations

from collections.abc import Iterator

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EventCallback


def walk_callbacks(callback: BaseCallback | None) -> Iterator[BaseCallback]:
    """Yield a callback and all that it contains."""
    if callback is None:
        return
    yield callback
    children: list[BaseCallback | None] = list(callback.callbacks) if isinstance(callback, CallbackList) else []
    if isinstance(callback, EventCallback):
        children += [callback.callback, getattr(callback, "callback_on_new_best", None)]
    for child in children:
        yield from walk_callbacks(child)
