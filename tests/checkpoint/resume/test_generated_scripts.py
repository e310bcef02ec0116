"""Generated scripts, killed at random points and rerun, end with the files of a script that was never killed."""

import itertools
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_safe import AutoResumeCallback
from tests.helpers import build_tiny_model

KILLED, REFUSED = 9, 10
USER_FILES = ["run/checkpoint-8/model.zip", "run/checkpoint-000002/manifest.json", "run/notes.txt", "run/.a.part"]


class BanditEnv(gym.Env):
    """Has no state, so that a resumed run equals an uninterrupted one bit for bit."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, payouts):
        self.payouts = np.array(payouts)

    def reset(self, *, seed=None, options=None):
        return np.float32([0.5, -1]), {}

    def step(self, action):
        return np.float32([0.5, -1]), self.payouts[action], True, False, {}


class Stage(NamedTuple):
    """One call of learn, the operations before it, and the save after it."""

    operations: list
    step_count: int
    reset_num_timesteps: bool
    stop_after: int | None


class Script(NamedTuple):
    algorithm: str
    stages: list
    reuses_path: bool
    keep_calls_mb: int
    payout: float


OPERATIONS = st.sampled_from(["load", "load_first", "set_parameters", "set_env", "set_gamma"])
STAGES = st.builds(
    Stage,
    st.lists(OPERATIONS, max_size=2),
    st.sampled_from([8, 12, 24]),
    st.booleans(),
    st.sampled_from([None, None, None, 3, 11]),
)
SCRIPTS = st.builds(
    Script,
    st.sampled_from(["PPO", "DQN"]),
    st.lists(STAGES, min_size=2, max_size=4),
    st.booleans(),
    st.sampled_from([1024, 1024, 0]),
    st.just(1.0),
)


def execute_script(script, reach_kill_point):
    """Run a script, and call ``reach_kill_point`` wherever it may be killed."""
    hyperparameters = {"n_steps": 8, "batch_size": 8, "n_epochs": 1} if script.algorithm == "PPO" else {"train_freq": 4}
    model = build_tiny_model(script.algorithm, BanditEnv([0, script.payout]), fast=False, **hyperparameters)
    model.save("saved/initial")
    # Beyond keep_calls_mb, a reused path holds a later model than the script expects.
    paths = [f"saved/{0 if script.reuses_path and script.keep_calls_mb else index}" for index in range(4)]
    for index, stage in enumerate(script.stages):
        for operation in stage.operations:
            if operation in ("load", "load_first") and index:
                model = type(model).load(paths[index - 1 if operation == "load" else 0], model.env, device="cpu")
            elif operation == "set_parameters":
                model.set_parameters("saved/initial")
            elif operation == "set_env":
                model.set_env(BanditEnv([index, script.payout]))
            elif operation == "set_gamma":
                model.gamma *= 0.9
        start = 0 if stage.reset_num_timesteps else model.num_timesteps
        stop = start + (stage.stop_after or np.inf)
        callback = ConvertCallback(lambda *_, model=model, stop=stop: reach_kill_point() or model.num_timesteps < stop)
        resume_callback = AutoResumeCallback("run", 8, keep=2, keep_calls_mb=script.keep_calls_mb)
        model.set_logger(configure(f"logs/{index}", ["csv"]))
        model.learn(stage.step_count, [resume_callback, callback], reset_num_timesteps=stage.reset_num_timesteps)
        reach_kill_point()
        model.save(paths[index])


def run_process(script, directory, kill_point=None):
    """Run a script in a fork that exits without cleanup at ``kill_point``. Return its exit code and point count."""
    context = multiprocessing.get_context("fork")
    kill_point_count = context.RawValue("i", 0)

    def reach_kill_point():
        kill_point_count.value += 1
        if kill_point_count.value == kill_point:
            os._exit(KILLED)

    def main():
        os.chdir(directory)
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*(damaged|No checkpoint)")
        for name in ("replace", "unlink"):
            function = getattr(os, name)
            setattr(
                os, name, lambda *args, function=function, **kwargs: reach_kill_point() or function(*args, **kwargs)
            )
        try:
            execute_script(script, reach_kill_point)
        except ValueError as error:
            if "another run" not in str(error):
                raise
            print(error, file=sys.stderr)
            sys.exit(REFUSED)

    (process := context.Process(target=main)).start()
    process.join()
    return process.exitcode, kill_point_count.value


def read_results(script, directory):
    # A repeated rollout draws other random numbers, so weights are comparable only without early stops.
    has_early_stop = any(stage.stop_after for stage in script.stages)
    results = {}
    for path in Path(directory, "saved").glob("*.zip"):
        data, parameters, _ = load_from_zip_file(path, device="cpu")
        weights = None if has_early_stop else [each.tolist() for each in parameters["policy"].values()]
        results[path.name] = data["num_timesteps"], data["_n_updates"], data["gamma"], weights
    for path in Path(directory, "logs").glob("*/progress.csv"):
        results[path.parent.name] = len(path.read_text().splitlines())
    return results


@pytest.mark.posix
@settings(max_examples=int(os.environ.get("RESUME_EXAMPLE_COUNT", 7)), phases=[Phase.generate])
@example(
    Script(
        "DQN", [Stage([], 8, False, 3), Stage(["set_env"], 12, False, 3), Stage([], 8, True, None)], False, 1024, 1.0
    ),
    np.random.default_rng(402),
)
@given(SCRIPTS, st.integers(0, 2**32).map(np.random.default_rng))
def test_killed_script_ends_with_the_files_of_an_uninterrupted_one(script, generator):
    # The first call of learn imports and verifies much code, which the forked processes then inherit.
    build_tiny_model(script.algorithm, fast=False).learn(10, AutoResumeCallback(tempfile.mkdtemp(dir="."), 8))
    reference_directory, directory = tempfile.mkdtemp(dir="."), tempfile.mkdtemp(dir=".")
    user_files = [Path(directory, name) for name in USER_FILES]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    exit_code, kill_point_count = run_process(script, reference_directory)
    assert exit_code == 0
    expected = read_results(script, reference_directory)

    for attempt in itertools.count():
        kill_point = generator.integers(1, kill_point_count * 2 // 3) if attempt < 3 else None
        exit_code, _ = run_process(script, directory, kill_point)
        if exit_code != KILLED:
            break
    assert exit_code == 0 and read_results(script, directory) == expected
    assert run_process(script, directory)[0] == 0 and read_results(script, directory) == expected
    last_stage = script.stages[-1]
    if not last_stage.stop_after or last_stage.stop_after > last_stage.step_count + 8:
        assert run_process(script._replace(payout=2.0), directory)[0] == REFUSED
    assert all(path.read_text() == "{}" for path in user_files)
