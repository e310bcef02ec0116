"""Does it learn as well? Trains SB3 and the Safe class with RL Zoo's settings, then prints and plots the scores.

    python benchmarks/quality.py [--suite short|alarms|long-alarms|full] [--only TEXT]
        [--output-directory DIR] [--plot FILE]

Each finished run is kept in DIR, so the command continues where it was stopped. Each run has one thread, and
its time is that thread's, so several copies of the command with different ``--only`` may run at once. The
exit status is 1 if sb3_safe gave any warning in a fault-free env.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import rl_zoo3
import torch as th
import yaml
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import sync_envs_normalization

import sb3_safe

gym.register_envs(ale_py)
# RL Zoo has no MaskablePPO, so it gets PPO's settings.
SB3_CLASSES = {**ALGOS, "ppo_mask": MaskablePPO}
DISCRETE, CONTINUOUS = "CartPole-v1 Acrobot-v1 MountainCar-v0", "Pendulum-v1 MountainCarContinuous-v0"
MUJOCO = "Hopper-v4 HalfCheetah-v4 Walker2d-v4 Ant-v4 Swimmer-v4 Humanoid-v4 HumanoidStandup-v4"
ATARI = "PongNoFrameskip-v4 BreakoutNoFrameskip-v4"
POINT_COUNT = 40


class Experiment(NamedTuple):
    algo: str
    env: str
    timestep_count: int
    seed_count: int
    variants: tuple[str, ...] = ("SB3", "sb3_safe")
    # Whether the updates start, and an evaluation takes place, within the run's few steps.
    starts_early: bool = False


def get_zoo_name(algo: str) -> str:
    return algo.removesuffix("_mask")


def has_settings(algo: str, env: str) -> bool:
    """Return whether RL Zoo has settings for this pair."""
    text = (Path(rl_zoo3.__file__).parent / "hyperparams" / f"{get_zoo_name(algo)}.yml").read_text()
    return ("atari" if env in ATARI else env) in yaml.safe_load(text)


WITH_FAULTS = ("SB3", "sb3_safe", "SB3, faulty env", "sb3_safe, faulty env")
SUITES = {
    "short": [
        Experiment("ppo", "CartPole-v1", 100_000, 5, WITH_FAULTS),
        Experiment("ppo", "Acrobot-v1", 200_000, 5),
        Experiment("sac", "Pendulum-v1", 8_000, 5, WITH_FAULTS),
    ],
    # Healthy runs of all twelve algorithms, with evaluations. They must give no warning.
    "alarms": [
        Experiment(algo, env, steps, 1, ("sb3_safe",), starts_early=True)
        for algos, envs, steps in [
            ("ppo a2c trpo", f"{DISCRETE} {CONTINUOUS} {MUJOCO}", 4096),
            ("ppo_mask", DISCRETE, 4096),
            ("ppo_lstm", "CartPoleNoVel-v1 PendulumNoVel-v1 MountainCarContinuousNoVel-v0 Hopper-v4", 1024),
            ("dqn qrdqn", DISCRETE, 2200),
            ("sac td3 ddpg tqc crossq", f"{CONTINUOUS} {MUJOCO}", 2200),
            ("ppo a2c ppo_lstm ppo_mask", ATARI, 1024),
            ("dqn qrdqn", ATARI, 2200),
        ]
        for algo in algos.split()
        for env in envs.split()
        if has_settings(algo, env)
    ],
    # Long enough to learn, and so for a false alarm of divergence or collapse.
    "long-alarms": [
        Experiment(algo, env, steps, 1, ("sb3_safe",))
        for algo, env, steps in [
            ("ppo", "Pendulum-v1", 50_000),
            ("ppo", "MountainCarContinuous-v0", 20_000),
            ("a2c", "CartPole-v1", 100_000),
            ("a2c", "Pendulum-v1", 100_000),
            ("trpo", "Pendulum-v1", 50_000),
            ("ppo_lstm", "CartPoleNoVel-v1", 5_000),
            ("dqn", "CartPole-v1", 20_000),
            ("qrdqn", "CartPole-v1", 10_000),
            ("sac", "MountainCarContinuous-v0", 10_000),
            ("td3", "Pendulum-v1", 12_000),
            ("ddpg", "Pendulum-v1", 12_000),
            ("tqc", "Pendulum-v1", 1_500),
            ("crossq", "Pendulum-v1", 1_500),
        ]
    ],
    "full": [Experiment("ppo", env, 1_000_000, 3) for env in ("HalfCheetah-v4", "Walker2d-v4")],
}


class FaultInjector(gym.Wrapper):
    """Replaces the observation or the reward of one step in 200 with NaN."""

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        draw = self.np_random.random()
        return observation * (np.nan if draw < 0.0025 else 1), np.nan if 0.0025 <= draw < 0.005 else reward, *rest


class AllActionsValid(gym.Wrapper):
    """Gives MaskablePPO its masks."""

    def action_masks(self) -> np.ndarray:
        return np.ones(self.action_space.n, bool)


def get_overrides(experiment: Experiment, variant: str) -> dict[str, Any]:
    """Return the settings that differ from RL Zoo's."""
    if experiment.algo == "ppo_mask":
        atari = ["stable_baselines3.common.atari_wrappers.AtariWrapper"] * (experiment.env in ATARI)
        return {"env_wrapper": [*atari, f"{__name__}.AllActionsValid"]}
    if experiment.starts_early and issubclass(SB3_CLASSES[experiment.algo], OffPolicyAlgorithm):
        return {"learning_starts": experiment.timestep_count - 50, "buffer_size": 5000}
    return {"env_wrapper": f"{__name__}.FaultInjector"} if "faulty" in variant else {}


def run_experiment(experiment: Experiment, variant: str, seed: int, log_directory: str) -> dict[str, Any]:
    """Train once. The score is the mean of 20 deterministic fault-free episodes, or the run's own evaluation."""
    sb3_class, algo = SB3_CLASSES[experiment.algo], get_zoo_name(experiment.algo)
    ALGOS[algo] = sb3_class if variant.startswith("SB3") else getattr(sb3_safe, f"Safe{sb3_class.__name__}")
    manager = ExperimentManager(
        argparse.Namespace(), algo, experiment.env, log_directory, "", experiment.timestep_count, 0,
        seed=seed, verbose=0, hyperparams=get_overrides(experiment, variant),
    )  # fmt: skip
    model, curve, start = manager.setup_experiment()[0], [], time.process_time()

    def record_point() -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer][-10:]
        curve.append([model.num_timesteps, time.process_time() - start, np.mean(returns) if returns else np.nan])
        return True

    callbacks = [EveryNTimesteps(experiment.timestep_count // POINT_COUNT, ConvertCallback(lambda *_: record_point()))]
    if experiment.starts_early:
        env = manager.create_envs(1, eval_env=True, no_log=True)
        is_stochastic = experiment.env in ATARI
        evaluation = EvalCallback(env, n_eval_episodes=1, eval_freq=1, deterministic=not is_stochastic)
        callbacks.append(EveryNTimesteps(experiment.timestep_count * 3 // 4, evaluation))
    try:
        model.learn(experiment.timestep_count, callbacks)
    except ValueError as error:
        return {"curve": curve, "died": model.num_timesteps, "error": str(error)[:100]}
    seconds = time.process_time() - start
    if experiment.starts_early:
        return {"curve": curve, "seconds": seconds, "score": evaluation.last_mean_reward}
    if "faulty" in variant:
        manager.env_wrapper = None
    env = manager.create_envs(1, eval_env=True, no_log=True)
    sync_envs_normalization(model.env, env)
    return {"curve": curve, "seconds": seconds, "score": float(evaluate_policy(model, env, 20)[0])}


def load_or_run(
    experiment: Experiment, variant: str, seed: int, output_directory: Path, name_filter: str
) -> dict[str, Any] | None:
    """Read a run's result, after training it if the result is missing."""
    path = output_directory / f"{experiment.algo} {experiment.env} {experiment.timestep_count} {variant} {seed}.json"
    if not path.exists() and name_filter in path.name:
        with tempfile.TemporaryDirectory() as log_directory, contextlib.redirect_stdout(io.StringIO()):  # noqa: SIM117
            with warnings.catch_warnings(record=True) as records:
                warnings.simplefilter("always")
                outcome = run_experiment(experiment, variant, seed, log_directory)
        # sb3_safe's warnings point at the line that has called it.
        package_warnings = [
            each for each in records if each.filename == __file__ or each.category is sb3_safe.FaultWarning
        ]
        outcome["warnings"] = [str(each.message) for each in package_warnings]
        path.with_suffix(".part").write_text(json.dumps(outcome))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text()) if path.exists() else None


def format_cells(runs: list[dict[str, Any]]) -> str:
    """Describe the runs of one variant, as cells of a table."""
    if failure_timesteps := [run["died"] for run in runs if "died" in run]:
        return f"{len(failure_timesteps)} died, by step {max(failure_timesteps):,} | | "
    scores, seconds = [run["score"] for run in runs], np.mean([run["seconds"] for run in runs])
    spread = f" ({min(scores):,.0f} to {max(scores):,.0f})" * (len(runs) > 1)
    return f"{np.mean(scores):,.0f}{spread} | {seconds:.0f} | {sum(len(run['warnings']) for run in runs)}"


def plot_results(results: dict[Experiment, dict[str, list[dict[str, Any]]]], path: Path) -> None:
    """Draw the training return against steps and against time. A band spans the worst seed to the best."""
    figure, axes = plt.subplots(2, len(results), figsize=(11, 6), squeeze=False, layout="constrained")
    for (by_steps, by_time), (experiment, variants) in zip(axes.T, results.items(), strict=True):
        for variant, runs in variants.items():
            color = f"C{WITH_FAULTS.index(variant)}"
            if failure_timesteps := [run["died"] for run in runs if "died" in run]:
                by_steps.axvline(max(failure_timesteps), color=color, linestyle=":", label=f"{variant}: dies")
                continue
            length = min(len(run["curve"]) for run in runs)
            steps, seconds, returns = np.array([run["curve"][:length] for run in runs]).T
            for axis, x in ((by_steps, steps.mean(1)), (by_time, seconds.mean(1))):
                axis.plot(x, returns.mean(1), color=color, label=variant)
                axis.fill_between(x, returns.min(1), returns.max(1), color=color, alpha=0.2, linewidth=0)
        by_steps.set(title=f"{experiment.algo.upper()} {experiment.env}", xlabel="steps", ylabel="training return")
        by_steps.ticklabel_format(axis="x", scilimits=(3, 3))
        by_time.set(xlabel="seconds on one core", ylabel="training return")
    axes[0, 0].legend(fontsize="small")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", choices=SUITES, default="short")
    parser.add_argument("--only", default="", help="train only the runs whose file name holds this text")
    parser.add_argument("--output-directory", type=Path, default=Path("runs/quality"))
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    th.set_num_threads(1)
    results: dict[Experiment, dict[str, list[dict[str, Any]]]] = defaultdict(dict)
    false_alarms = []
    print("| Task | Steps | Side | Seeds | Score | Seconds | Warnings |\n" + "|---" * 7 + "|")
    for experiment in SUITES[args.suite]:
        for variant in experiment.variants:
            loaded_runs = (
                load_or_run(experiment, variant, seed, args.output_directory, args.only)
                for seed in range(experiment.seed_count)
            )
            if runs := list(filter(None, loaded_runs)):
                results[experiment][variant] = runs
                task = f"{experiment.algo.upper()} {experiment.env} | {experiment.timestep_count:,}"
                print(f"| {task} | {variant} | {len(runs)} | {format_cells(runs)} |", flush=True)
                if variant == "sb3_safe":
                    texts = (text for run in runs for text in [*run["warnings"], run.get("error")] if text)
                    false_alarms += [f"{task}: {text}" for text in texts]
    if args.plot or "alarms" not in args.suite:
        plot_results(results, args.plot or args.output_directory / f"{args.suite}.png")
    sys.exit("\n".join(false_alarms) or None)


if __name__ == "__main__":
    main()
