"""All set-up checks, by the time at which they run. A check only reads, and returns a message or None."""

from __future__ import annotations

from sb3_safe.diagnostics.setup_checks import envs, inference, network, training

BEFORE_LEARN = (
    training.check_learning_starts,
    training.check_gradient_steps,
    training.check_rollout_length,
    training.check_callback_frequency,
    network.check_unregistered_layers,
    network.check_erased_weights,
    envs.check_action_start,
    envs.check_observation_start,
    envs.check_action_dtype,
    envs.check_frame_stack_dtype,
    envs.check_reset_result,
    envs.check_evaluation_wrappers,
)
DURING_INITIAL_STEPS = (
    envs.check_observation_cast,
    envs.check_observation_scale,
    envs.check_image_range,
    envs.check_constant_observations,
    envs.check_reward_scale,
    envs.check_action_bounds,
)
AFTER_FIRST_UPDATE = (network.check_dropout,)
AFTER_SAMPLED_UPDATE = (training.check_assigned_settings,)
AFTER_FAULT = (envs.check_recurring_fault,)
AFTER_LEARN = (training.check_callback_result, training.check_schedule_loop)
ON_PREDICT = (inference.check_action_masks, inference.check_recurrent_state)
# These also get the exception that ended learn, and their message replaces it.
ON_ERROR = (envs.explain_old_api, envs.explain_discrete_range)
