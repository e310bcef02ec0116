from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_safe import FaultWarning, LengthBudget
from sb3_safe.guards import evaluation
from tests.diagnostics.helpers import record_warnings
from tests.guards.helpers import SingleActionEnv, create_scripted_envs
from tests.helpers import (
    ALL,
    DISCRETE,
    INF,
    NAN,
    OFF_POLICY,
    CallAt,
    Tracer,
    build_tiny_model,
    create_tracer_envs,
    get_messages,
)

MASKED = "MaskablePPO"
NO_UPDATES = {name: {"learning_starts": 99} for name in OFF_POLICY}


def make_eval_callback(env, cls=EvalCallback, **settings):
    return cls(env, **{"eval_freq": 16, "n_eval_episodes": 2, "verbose": 0, "warn": False, **settings})


def learn_and_get_warnings(name, callback, env=None, **settings):
    """Train for 16 steps of two envs, and return the warning messages."""
    model = build_tiny_model(name, env or create_scripted_envs(name), **NO_UPDATES.get(name, {}))
    with record_warnings() as messages:
        model.learn(32, callback, **settings)
    assert model.num_timesteps == 32
    # The runs are too short to train or evaluate, which the set-up checks point out.
    return [text for text in messages if not text.startswith("learning_starts") and "never evaluate" not in text]


def sum_attribute(env, name):
    return sum(env.get_attr(name))


class EpisodicLifeWrapper(gym.Wrapper):
    """Ends an episode on every other step, and continues after the reset, as Atari's EpisodicLifeEnv does."""

    is_game_over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_game_over else (self.unwrapped.get_observation(), {})

    def step(self, action):
        observation, reward, _, self.is_game_over, info = self.env.step(action)
        return observation, reward, self.unwrapped.step_count % 2 == 0, self.is_game_over, info


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["plain", "normalized"])
@pytest.mark.parametrize("actions", [DISCRETE, spaces.MultiDiscrete([3, 3])], ids=["discrete", "multi-discrete"])
def test_plain_eval_callback_evaluates_with_masks(actions, wrap):
    env = wrap(create_scripted_envs(MASKED, action_space=actions))
    assert (
        learn_and_get_warnings(
            MASKED,
            EveryNTimesteps(16, make_eval_callback(env, eval_freq=1)),
            wrap(create_scripted_envs(MASKED, action_space=actions)),
        )
        == []
    )
    assert (
        sum_attribute(env, "total_step_count") == sum_attribute(env, "mask_call_count") == 40
        and sum_attribute(env, "illegal_action_count") == 0
    )


@pytest.mark.parametrize("use_masking", [True, False])
def test_maskable_eval_callback_is_unchanged(use_masking):
    learn_and_get_warnings(
        MASKED, make_eval_callback(env := create_scripted_envs(MASKED), MaskableEvalCallback, use_masking=use_masking)
    )
    assert sum_attribute(env, "mask_call_count") == 20 * use_masking


def test_run_without_masks_is_evaluated_without_them():
    assert (
        learn_and_get_warnings(MASKED, make_eval_callback(env := create_scripted_envs(MASKED)), use_masking=False) == []
    )
    assert sum_attribute(env, "total_step_count") == 20 and sum_attribute(env, "mask_call_count") == 0


def test_evaluation_env_without_masks_is_reported():
    with record_warnings() as messages:
        model = build_tiny_model(MASKED, gym.make("CartPole-v1"))
        model.env.envs[0].action_masks = lambda: [True, True]
        model.learn(16, make_eval_callback(Monitor(gym.make("CartPole-v1"))))
    assert ["evaluated without them" in text for text in messages] == [True]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("PPO", {"obs": NAN}),
        ("DQN", {"obs": INF}),
        ("RecurrentPPO", {"reward": INF}),
        ("SAC", {"reward": NAN, "terminated": True}),
        (MASKED, {"mask": False}),
    ],
)
@pytest.mark.parametrize("monitor", [Monitor, lambda env: env], ids=["monitored", "unmonitored"])
def test_invalid_episode_is_replaced_by_another(name, fault, monitor):
    def get_fault(step):
        return {"reward": -1.0, "info": {"is_success": step not in (15, 16)}, **(fault if step == 15 else {})}

    action_space = create_scripted_envs(name).action_space
    env = DummyVecEnv([lambda: monitor(Tracer(faults=get_fault, action_space=action_space))])
    callback = make_eval_callback(
        VecNormalize(env, norm_reward=False), n_eval_episodes=3, log_path=".", best_model_save_path="."
    )
    with pytest.warns(FaultWarning, match="(?s)In an evaluation.*at timestep 32.*not counted"):
        model = build_tiny_model(name, VecNormalize(create_tracer_envs(name)), **NO_UPDATES.get(name, {})).learn(
            32, callback
        )
    assert callback.evaluations_results == [[-12] * 3] and callback.evaluations_length == [[12] * 3]
    assert callback.evaluations_successes == [[True] * 3] and Path("best_model.zip").exists()
    assert model.health.total == 1 and np.isfinite(callback.eval_env.obs_rms.var).all()


@pytest.mark.parametrize("monitor", [Monitor, lambda env: env], ids=["monitored", "unmonitored"])
@pytest.mark.parametrize(
    "settings",
    [{"faults": lambda step: {} if step % 3 else {"obs": NAN}}, {"bad_resets": range(9999)}],
    ids=["step", "reset"],
)
def test_evaluation_without_valid_episodes_scores_nan_and_the_callback_finishes(monitor, settings):
    class StopAfterEvaluation(EvalCallback):
        def _on_step(self):
            return super()._on_step() and not self.evaluations_results

    callback = make_eval_callback(DummyVecEnv([lambda: monitor(Tracer(**settings))]), StopAfterEvaluation, log_path=".")
    with pytest.warns(FaultWarning) as caught:
        assert build_tiny_model("PPO").learn(96, callback).num_timesteps == 32
    assert "Its score is NaN" in get_messages(caught)[-1] and callback.best_mean_reward == -INF
    assert np.isnan(np.load("evaluations.npz")["results"]).tolist() == [[True, True]]


def test_infinite_terminal_penalty_counts_in_the_score():
    callback = make_eval_callback(create_tracer_envs("PPO", {"faults": {3: {"reward": -INF, "terminated": True}}}))
    with pytest.warns(FaultWarning, match="kept with a reward of -1e"):
        build_tiny_model("PPO").learn(32, callback)
    assert callback.last_mean_reward == pytest.approx(-5e14)


@pytest.mark.parametrize(("name", "limit"), [*((name, TimeLimit) for name in ALL), ("PPO", LengthBudget)])
def test_evaluation_with_monitor_beneath_the_time_limit_scores_nan(name, limit):
    env = DummyVecEnv([lambda: limit(Monitor(SingleActionEnv(name, length=None)), 2)])
    callback, next_callback = make_eval_callback(env, eval_freq=8), CallAt(0, None)
    (text,) = learn_and_get_warnings(name, [callback, next_callback])
    assert "Monitor lies beneath" in text and sum_attribute(env, "total_step_count") == 2 * 20
    assert callback.best_mean_reward == -float("inf") and next_callback.n_calls == 16


def test_unmonitored_terminations_abort_the_evaluation():
    (text,) = learn_and_get_warnings(
        "PPO",
        make_eval_callback(DummyVecEnv([lambda: EpisodicLifeWrapper(Monitor(SingleActionEnv("PPO", length=None)))])),
    )
    assert "after 200 consecutive ones it is stopped" in text


@pytest.mark.parametrize(
    ("make_env", "score"),
    [
        (lambda: DummyVecEnv([lambda: EpisodicLifeWrapper(Monitor(SingleActionEnv("PPO", length=41)))]), 41),
        (lambda: DummyVecEnv([lambda: TimeLimit(SingleActionEnv("PPO", length=None), 2)]), 2),
        (lambda: VecMonitor(DummyVecEnv([lambda: TimeLimit(SingleActionEnv("PPO", length=None), 2)])), 2),
    ],
    ids=["lives", "no monitor", "VecMonitor"],
)
def test_finite_evaluation_keeps_its_score(make_env, score):
    callback = make_eval_callback(make_env(), n_eval_episodes=12)
    assert [text for text in learn_and_get_warnings("PPO", callback) if "same type" not in text] == []
    assert callback.best_mean_reward == score


@pytest.mark.parametrize("limited", [False, True])
def test_long_episode_is_reported_unless_it_has_a_time_limit(limited, monkeypatch):
    monkeypatch.setattr(evaluation, "LONG_EPISODE_STEP_COUNT", 30)
    env = SingleActionEnv("PPO", length=40)
    callback = make_eval_callback(Monitor(TimeLimit(env, 99) if limited else env))
    assert ["not ended in 30 steps" in text for text in learn_and_get_warnings("PPO", callback)] == [True] * (
        not limited
    )
    assert callback.best_mean_reward == 40


@pytest.mark.parametrize("name", ALL)
def test_evaluating_on_the_training_env_is_reported(name):
    env = create_scripted_envs(name)
    (text,) = learn_and_get_warnings(name, make_eval_callback(env), env)
    assert text.startswith("EvalCallback evaluates on the training env")


def test_training_env_is_recognized_beneath_other_wrappers():
    env = create_scripted_envs("PPO")
    (text,) = learn_and_get_warnings("PPO", make_eval_callback(Monitor(env.envs[1].unwrapped), eval_freq=999), env)
    assert "training env" in text


def test_user_defined_callback_evaluating_on_the_training_env_is_reported():
    (text,) = learn_and_get_warnings("SAC", CallAt(5, lambda model: evaluate_policy(model, model.get_env(), 1)))
    assert text.startswith("A callback evaluates on the training env")


def test_other_uses_of_the_training_env_give_no_warning():
    class EvaluateAtTrainingEnd(CallAt):
        def _on_training_end(self):
            evaluate_policy(self.model, self.training_env, 1)

    separate = CallAt(3, lambda model: evaluate_policy(model, create_scripted_envs("SAC"), 1))
    assert (
        learn_and_get_warnings(
            "SAC", [CallAt(2, lambda model: model.env.reset()), separate, EvaluateAtTrainingEnd(0, None)]
        )
        == []
    )
