"""Finds the update that replaces an algorithm's ``train``."""

from __future__ import annotations

from typing import Any

from sb3_safe.algorithms.updates.a2c import A2CUpdate
from sb3_safe.algorithms.updates.base import Update
from sb3_safe.algorithms.updates.dqn import DQNUpdate, QRDQNUpdate
from sb3_safe.algorithms.updates.ppo import MaskablePPOUpdate, PPOUpdate, RecurrentPPOUpdate
from sb3_safe.algorithms.updates.sac import CrossQUpdate, SACUpdate, TQCUpdate
from sb3_safe.algorithms.updates.td3 import TD3Update
from sb3_safe.algorithms.updates.trpo import TRPOUpdate

_UPDATES: tuple[type[Update[Any]], ...] = (
    *(PPOUpdate, MaskablePPOUpdate, RecurrentPPOUpdate, A2CUpdate, TRPOUpdate),
    *(DQNUpdate, QRDQNUpdate, TD3Update, SACUpdate, TQCUpdate, CrossQUpdate),
)


def get_update_class(cls: type) -> type[Update[Any]]:
    """Return the update for a subclass of one of SB3's algorithms."""
    return next(update for update in _UPDATES if issubclass(cls, update.replaces))
