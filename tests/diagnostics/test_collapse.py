import warnings

import numpy as np
import pytest
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback

from sb3_safe import AutoResumeCallback
from sb3_safe.diagnostics.collapse import CONSTANT_RETURN, ENTROPY_COLLAPSE, RETURN_COLLAPSE, find_curve_failures
from sb3_safe.diagnostics.curves import MAX_SAMPLE_COUNT, LearningCurve, append_sample
from tests.diagnostics.helpers import assert_one_message, create_envs, record_learn
from tests.helpers import NAN, OFF_POLICY, CallAt, build_tiny_model

EPISODE_COUNT = 2000


def interpolate(values, count):
    return np.interp(np.linspace(0, len(values) - 1, count), range(len(values)), values)


def find_kinds(episode_returns, entropies=(NAN, NAN), stds=(NAN, NAN), is_pretrained=False):
    """Apply the rules to a log of the mean of 100 episodes, which has a row every 10 episodes of 50 steps."""
    ends = np.arange(10, len(episode_returns) + 1, 10)
    means = np.array([episode_returns[max(end - 100, 0) : end].mean() for end in ends])
    columns = (interpolate(values, len(ends)) for values in ([50, 50], entropies, stds))
    return [
        finding.kind for finding in find_curve_failures(LearningCurve(ends * 50, means, *columns), {}, is_pretrained)
    ]


def sample_returns(means):
    return interpolate(means, EPISODE_COUNT) * np.random.default_rng(0).gamma(6, 1 / 6, EPISODE_COUNT)


@pytest.mark.parametrize(
    "means",
    [
        [20, 490, 490, 20, 20],
        [20, 490, 490, 180, 180],
        [-1200, -150, -150, -1100, -1100],
        [490, 490, 9, 9],
        [-100, 500, -80, -80],
    ],
)
def test_lasting_collapse_is_found(means):
    assert find_kinds(sample_returns(means)) == [RETURN_COLLAPSE]


@pytest.mark.parametrize(
    "means",
    [
        [20, 490, 20, 20, 490],
        [20, 490, 490, 380, 380],
        [-1200, -150, -150, -260],
        [500, 500, 420, 420],
        [20, *[490] * 30, 20],
    ],
    ids=["recovered", "small decline", "negative", "fine-tuned", "not lasting yet"],
)
def test_dip_or_small_decline_is_no_failure(means):
    assert find_kinds(sample_returns(means)) == []


@pytest.mark.parametrize(
    "sample",
    [
        lambda rng, count: rng.normal(size=count),
        lambda rng, count: rng.pareto(1.1, count),
        lambda rng, count: rng.standard_t(2, count),
        lambda rng, count: 1.0 * (rng.random(count) < 0.003),
    ],
    ids=["zero mean", "heavy tail", "two heavy tails", "rare success"],
)
def test_noise_is_no_collapse(sample):
    rng = np.random.default_rng(0)
    assert not any(RETURN_COLLAPSE in find_kinds(sample(rng, count)) for count in [150, 400, 2000] * 10)


@pytest.mark.parametrize(
    ("means", "arguments", "expected"),
    [
        ([22, 9, 9, 9], {"entropies": [0.69, 1e-4, 1e-4]}, [ENTROPY_COLLAPSE]),
        ([-1200, -1500, -1500], {"stds": [1, 1e-3, 1e-3], "entropies": [1, -5]}, [ENTROPY_COLLAPSE]),
        ([22, 9, 9, 9], {"entropies": [1e-4, 1e-4]}, [ENTROPY_COLLAPSE]),
        ([22, 500, 500], {"entropies": [0.69, 1e-4, 1e-4]}, []),
        ([22, 22], {"entropies": [0.69, 1e-4, 0.5]}, []),
        ([500, 500], {"entropies": [0, 0]}, []),
        ([-1200, -1200], {"stds": [1, 0.2], "entropies": [1, -5]}, []),
    ],
    ids=[
        "discrete",
        "continuous",
        "before the first row",
        "solved",
        "recovered",
        "single legal action",
        "negative differential entropy",
    ],
)
def test_entropy_collapse_needs_a_poor_return(means, arguments, expected):
    assert find_kinds(sample_returns(means), **arguments) == expected


@pytest.mark.parametrize(
    ("value", "episode_count", "is_pretrained", "expected"),
    [
        (0, 400, False, True),
        (-200, 400, False, True),
        (0, 400, True, True),
        (-200, 200, False, False),
        (500, 400, True, False),
    ],
)
def test_constant_return_needs_a_long_run(value, episode_count, is_pretrained, expected):
    assert find_kinds(np.full(episode_count, value), is_pretrained=is_pretrained) == [CONSTANT_RETURN] * expected


def test_curve_is_thinned_evenly():
    samples = []
    for timestep in range(20_000):
        append_sample(samples, (timestep,))
    assert len(samples) <= MAX_SAMPLE_COUNT and samples[0] == (0,) and np.diff(np.ravel(samples)).max() < 100


def build_scripted_model(name, rewards, env_count=2, **settings):
    """Return a model whose reward passes through ``rewards`` in 512 steps, whatever it does."""
    steps = np.linspace(0, 512, len(rewards))
    env = create_envs(name, env_count=env_count, length=2, reward=lambda step: np.interp(step, steps, rewards))
    settings |= {"train_freq": 16} if name in OFF_POLICY else {"n_epochs": 1} if "PPO" in name else {}
    return build_tiny_model(name, env, stats_window_size=10, fast=False, **settings)


@pytest.mark.parametrize("name", ["PPO", "TRPO", "SAC", "DQN"])
def test_learn_reports_a_collapse_with_the_best_checkpoint(name):
    messages = record_learn(build_scripted_model(name, [0, 1, 0.9, 0, 0]), 1024, CheckpointCallback(144, "models"))
    assert_one_message(
        messages, r"collapsed: it fell from a peak of 1.9\d+ at timestep 288 to 0,.* lower .*_288_steps.zip"
    )
    assert ("learning_rate" in messages[0]) == (name != "TRPO")


def test_learn_prefers_the_best_model_and_ignores_files_of_other_runs():
    old_model = build_tiny_model("A2C").learn(0)
    old_model.num_timesteps = 256
    old_model.save("models/rl_model_256_steps")
    messages = record_learn(build_scripted_model("A2C", [0, 1, 1, 0, 0]), 1024, CheckpointCallback(500, "models"))
    assert "go back" not in messages[0]
    evaluation = EvalCallback(create_envs("A2C"), eval_freq=128, best_model_save_path="best", verbose=0)
    messages = record_learn(
        build_scripted_model("A2C", [0, 1, 1, 0, 0]), 1024, [CheckpointCallback(200, "models"), evaluation]
    )
    assert_one_message(messages, r"go back to is best.best_model.zip")


def test_learn_is_silent_about_a_dip_that_recovers():
    assert record_learn(build_scripted_model("A2C", [0, 1, 1, 0, 0, 0, 1, 1]), 1024) == []


def test_learn_reports_before_its_end_a_collapse_that_lasts_for_half_of_it():
    model = build_scripted_model("A2C", [0, 1, 1, *[0] * 6], env_count=16)
    with pytest.raises(UserWarning, match="collapsed"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.learn(14_000)
    assert 10_000 <= model.num_timesteps < 11_000


def raise_preemption(model):
    raise OSError("preempted")


def test_curve_survives_a_resume():
    with pytest.raises(OSError, match="preempted"):
        build_scripted_model("A2C", [0, 1, 1, 0, 0]).learn(
            1024, [AutoResumeCallback("run", 256, keep=20), CallAt(420, raise_preemption)]
        )
    model = build_scripted_model("A2C", [0, 1, 1, 0, 0])
    for env in model.env.envs:
        env.unwrapped.total_step_count = 420
    messages = record_learn(model, 1024, [AutoResumeCallback("run", 256, keep=20), CallAt(999, raise_preemption)])
    assert any("peak of 2 " in message and "checkpoint-" in message for message in messages), messages


def test_return_in_another_env_is_not_compared():
    model = build_scripted_model("A2C", [0, 1, 1]).learn(512)
    model.set_env(create_envs("A2C", length=2, reward=lambda step: step / 1e4))
    assert record_learn(model, 512, reset_num_timesteps=False) == []


def test_learn_reports_a_constant_return():
    assert_one_message(
        record_learn(build_scripted_model("DQN", [0, 0]), 1024), "constant: it was 0 .* exploration_fraction"
    )


def test_learn_reports_zero_rewards_without_a_finished_episode():
    env = create_envs("A2C", lambda step, _: [step % 2], length=None, reward=lambda _: 0.0, env_count=64)
    assert_one_message(record_learn(build_tiny_model("A2C", env), 52_000), "zero in all 5.,... timesteps")


def test_learn_reports_an_entropy_collapse():
    def make_deterministic(model):
        model.policy.action_net.bias.data[0] = 30

    env = create_envs("DQN", length=2, reward=lambda step: -step / 1e4 - 1)
    messages = record_learn(build_tiny_model("A2C", env), 640, CallAt(100, make_deterministic))
    assert_one_message(messages, "entropy has collapsed .* from 1.1 .* raise ent_coef")


def test_partial_loss_that_is_recovering_is_no_failure():
    assert find_kinds(sample_returns([20, 490, 490, 490, 130, 130, 210])) == []
    assert find_kinds(sample_returns([20, 490, 490, 490, 130, 130, 130])) == [RETURN_COLLAPSE]
