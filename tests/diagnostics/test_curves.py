"""Whether a return has risen, when all envs end their episodes at about the same time."""

import numpy as np

from sb3_safe.diagnostics.curves import LearningCurve, ReturnSeries


def create_series(returns):
    timesteps, missing = 1024.0 * np.arange(1, len(returns) + 1), np.full(len(returns), np.nan)
    return ReturnSeries(LearningCurve(timesteps, np.asarray(returns), np.full(len(returns), 50.0), missing, missing))


def test_rise_in_uneven_steps_is_an_improvement():
    returns = 20 + np.cumsum(np.tile([1.0, 1.0, 25.0], 10))
    assert create_series(returns).has_improved() and not create_series(returns[::-1]).has_improved()


def test_moving_mean_without_a_trend_does_not_rise_steadily():
    generator = np.random.default_rng(0)
    for _ in range(300):
        # Rare penalties make a mean over a window that is still filling rise steadily.
        episodes = generator.normal(size=620) - 100 * (generator.random(620) < 0.02)
        returns = [episodes[max(end - 100, 0) : end].mean() for end in range(20, 621, 20)]
        assert not create_series(returns)._has_rising_trend()
