import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer

from sb3_safe import NumericalError
from tests.guards.helpers import FAULTS, ignore_warnings
from tests.helpers import GOALS, NAN, VECTOR, build_tiny_model, create_tracer_envs, get_origins

NO_TIMEOUTS = {"replay_buffer_kwargs": {"handle_timeout_termination": False}}
BUFFERS = {
    "plain": (VECTOR, {}),
    "dict": (GOALS, {}),
    "n-step": (VECTOR, {"n_steps": 3}),
    "no timeouts": (VECTOR, NO_TIMEOUTS),
    "memory": (VECTOR, {"optimize_memory_usage": True, **NO_TIMEOUTS}),
    "her": (GOALS, {"replay_buffer_class": HerReplayBuffer}),
}
STEP_COUNT = 30


def fill_replay_buffer(kind, fault_schedules, size=600):
    space, buffer_settings = BUFFERS[kind]
    env = create_tracer_envs(
        "DQN", *({"faults": schedule} for schedule in fault_schedules), observation_space=space, length=STEP_COUNT
    )
    return build_tiny_model("DQN", env, learning_starts=999, buffer_size=size, **buffer_settings).learn(
        STEP_COUNT * len(fault_schedules)
    )


def get_observation_array(observations):
    return observations["observation"] if isinstance(observations, dict) else observations


@ignore_warnings
@pytest.mark.parametrize("kind", BUFFERS)
@settings(max_examples=12)
@given(
    fault_schedules=st.lists(
        st.dictionaries(st.integers(1, STEP_COUNT - 2), FAULTS, max_size=7), min_size=1, max_size=3
    ),
    overwrites_rows=st.booleans(),
)
def test_exactly_the_valid_transitions_are_sampled(kind, fault_schedules, overwrites_rows):
    model = fill_replay_buffer(
        kind, fault_schedules, size=17 * len(fault_schedules) if overwrites_rows and kind != "her" else 600
    )
    if kind == "her":
        for env in range(len(fault_schedules)):
            model.replay_buffer._compute_episode_length(env)
    batch = model.replay_buffer.sample(3000)
    starts, ends = (
        get_origins(get_observation_array(batch.observations)),
        get_origins(get_observation_array(batch.next_observations)),
    )
    assert batch.rewards.isfinite().all() and get_observation_array(batch.next_observations).abs().max() < 10
    for (env, step, episode), end, reward, done in set(
        zip(starts, ends, batch.rewards.flatten().tolist(), batch.dones.flatten().tolist(), strict=True)
    ):
        assert step + 1 not in fault_schedules[env]
        if done:
            # Only these two buffers store a truncation as a termination.
            assert kind == "memory" or (kind == "no timeouts" and step == STEP_COUNT - 1)
        else:
            span = end[1] - step
            assert (end[0], end[2]) == (env, episode) and 1 <= span <= (3 if kind == "n-step" else 1)
            assert kind == "her" or 0.85 * span < reward < 1.15 * span
    if not overwrites_rows:
        valid_steps = {
            (env, step)
            for env, schedule in enumerate(fault_schedules)
            for step in range(STEP_COUNT)
            if step + 1 not in schedule
        }
        assert {start[:2] for start in starts} == valid_steps


@ignore_warnings
def test_her_samples_no_goal_across_a_dropped_step():
    batch = fill_replay_buffer("her", [{}, {10: {"obs": NAN}, 20: {"reward": NAN}}]).replay_buffer.sample(3000)
    goals, starts = get_origins(batch.observations["desired_goal"]), get_origins(batch.observations["observation"])
    assert all((goal[0], goal[2]) == (start[0], start[2]) for goal, start in zip(goals, starts, strict=True))
    assert {start[2] for start in starts if start[0] == 1} == {1, 2}


@ignore_warnings
def test_overwritten_row_has_no_stale_timeout_flag():
    buffer = fill_replay_buffer("no timeouts", [{5: {"obs": NAN}, 25: {"terminated": True}}], size=10).replay_buffer
    assert buffer.dones[3, 0] == 1 and not buffer.timeouts.any()


def test_no_sample_spans_the_reset_after_a_numerical_error():
    model = build_tiny_model(
        "SAC", create_tracer_envs("SAC", {}, {"faults": {7: {"reward": NAN}}}), n_steps=3, on_fault="raise"
    )
    with pytest.raises(NumericalError):
        model.learn(64)
    batch = model.learn(32, reset_num_timesteps=False).replay_buffer.sample(2000)
    assert np.array_equal(batch.observations[:, 2], batch.next_observations[:, 2])
