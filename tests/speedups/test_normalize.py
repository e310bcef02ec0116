import copy
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe.compat.patching import Patches
from sb3_safe.core.values import iterate_running_statistics
from sb3_safe.speedups.normalize import iterate_normalizer_replacements
from tests.helpers import GOALS, IMAGE, INF, VECTOR, CallAt, build_tiny_model, create_tracer_envs


def record_run(fast, space=VECTOR, change_env=lambda env: None, n_envs=1, **settings):
    """Return the bytes and types of each step's outputs and state. ``change_env`` is called after 30 steps."""
    rng = np.random.default_rng(0)
    draw_reward = lambda step: {"reward": rng.normal() * 10 ** rng.uniform(-3, 3)}  # noqa: E731
    env, record = (
        VecNormalize(
            create_tracer_envs("PPO", *[{"faults": draw_reward}] * n_envs, observation_space=space), **settings
        ),
        [],
    )
    env.seed(0)
    with Patches() as patches:
        if fast:
            for replacement in iterate_normalizer_replacements(env):
                patches.replace_unmodified(*replacement)
        env.reset()
        for step in range(60):
            if step == 30:
                change_env(env)
            *arrays, infos = env.step(np.zeros((n_envs, 2), np.float32))
            moments = [(each.mean, each.var, each.count) for _, each in iterate_running_statistics(env)]
            state = (env.returns, env.old_obs, env.old_reward, *(info.get("terminal_observation") for info in infos))
            record += [pickle.dumps(copy.deepcopy(each)) for each in (*arrays, *state, *moments)]
    return record


@pytest.mark.parametrize("space", [VECTOR, spaces.Box(-INF, INF, (4,)), spaces.Box(-9, 9, (4,), int), IMAGE, GOALS])
@pytest.mark.parametrize(
    "settings",
    [{}, {"training": False}, {"norm_obs": False}, {"norm_reward": False}, {"clip_obs": 0.5, "clip_reward": 0.1}],
)
@pytest.mark.parametrize("n_envs", [1, 11])
def test_outputs_and_statistics_are_sb3s_bit_for_bit(space, settings, n_envs):
    assert record_run(True, space, n_envs=n_envs, **settings) == record_run(False, space, n_envs=n_envs, **settings)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_optimized_step_is_used(n_envs):
    with mock.patch("numpy.var", wraps=np.var) as variance:
        build_tiny_model("PPO", VecNormalize(create_tracer_envs("PPO", *[{}] * n_envs))).learn(16)
    assert variance.call_count < 5


class ResettingMeanStd(RunningMeanStd):
    def update(self, batch):
        self.count = 1.0
        super().update(batch)


@pytest.mark.parametrize(
    "change",
    [
        lambda env, patch: setattr(env, "obs_rms", ResettingMeanStd(shape=(4,))),
        lambda env, patch: setattr(env.ret_rms, "update", lambda batch: None),
        lambda env, patch: setattr(env, "normalize_reward", np.sign),
        lambda env, patch: setattr(env, "training", False),
        lambda env, patch: patch.setattr(VecNormalize, "_normalize_obs", lambda self, array, moments: array),
        lambda env, patch: patch.setattr(RunningMeanStd, "update_from_moments", lambda *_: None),
    ],
)
def test_user_change_during_the_run_takes_effect_immediately(change):
    records = []
    for fast in (False, True):
        with pytest.MonkeyPatch.context() as patch:
            records.append(record_run(fast, change_env=lambda env: change(env, patch)))
    assert records[0] == records[1] != record_run(False)


def test_file_saved_during_learn_contains_no_patch():
    env = VecNormalize(create_tracer_envs("PPO", {}))
    build_tiny_model("PPO", env).learn(16, CallAt(5, lambda model: model.env.save("env.pkl")))
    assert vars(pickle.loads(Path("env.pkl").read_bytes())).keys() == vars(copy.copy(env)).keys()
