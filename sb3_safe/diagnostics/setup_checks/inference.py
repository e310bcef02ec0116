"""Checks of the arguments of ``predict``."""

from __future__ import annotations

from sb3_safe.diagnostics.setup_checks.context import ModelRecord

# A few calls may be a quick trial, or the first steps of episodes.
_MIN_UNMASKED_CALL_COUNT, _MIN_STATELESS_CALL_COUNT = 5, 10


def check_action_masks(record: ModelRecord) -> str | None:
    """MaskablePPO predicts without masks."""
    if record.unmasked_call_count < _MIN_UNMASKED_CALL_COUNT or record.has_masked_actions is False:
        return None
    return (
        f"predict was called {record.unmasked_call_count} consecutive times without action_masks, so it may return "
        "invalid actions. Pass action_masks=env.action_masks(). To evaluate, use evaluate_policy from "
        "sb3_contrib.common.maskable.evaluation: the one from stable_baselines3 passes no masks."
    )


def check_recurrent_state(record: ModelRecord) -> str | None:
    """RecurrentPPO predicts without its state."""
    if record.stateless_call_count < _MIN_STATELESS_CALL_COUNT:
        return None
    return (
        f"predict was called {record.stateless_call_count} consecutive times without state, so the LSTM restarts at "
        "each step and has no memory. Pass it on: action, state = model.predict(observation, state, episode_start)."
    )
