"""A training script for the tests and the benchmark to kill.    python job.py DIRECTORY [key=value ...]

It prints a line when it has started, at each rollout, and around each save.
"""

import sys
import time

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_safe import AutoResumeCallback, SafePPO, SafeSubprocVecEnv, parse_overrides
from sb3_safe.checkpoint.store import CheckpointStore


def add_and_print(store, run, *args, add=CheckpointStore.add):
    print("saving", flush=True)
    add(store, run, *args)
    print("saved", run["timesteps"], flush=True)


class ProgressPrinter(BaseCallback):
    def __init__(self, pause):
        super().__init__()
        self.pause = pause

    def _on_training_start(self):
        print("started", self.model.num_timesteps, flush=True)

    def _on_rollout_start(self):
        print("rollout", self.model.num_timesteps, flush=True)

    def _on_step(self):
        time.sleep(self.pause)
        return True


def main(directory, total=10**9, save_freq=128, vec_env="dummy", pause=0, seed=0):
    th.set_num_threads(1)
    CheckpointStore.add = add_and_print
    cls = {"dummy": DummyVecEnv, "stock": SubprocVecEnv, "safe": SafeSubprocVecEnv}[vec_env]
    env = make_vec_env(
        "CartPole-v1", 2, vec_env_cls=cls, vec_env_kwargs={"start_method": "fork"} if vec_env == "stock" else {}
    )
    model = SafePPO(
        "MlpPolicy", env, lambda progress: 1e-3 * (progress + 0.1), n_steps=64, batch_size=128, gamma=0.98, seed=seed
    )
    model.set_logger(configure(directory, ["csv"]))
    model.learn(total, [AutoResumeCallback(directory, save_freq), ProgressPrinter(pause)])
    score = evaluate_policy(model, make_vec_env("CartPole-v1", seed=0), 5)[0]
    print("ended", model.num_timesteps, model._n_updates, model.lr_schedule(model._current_progress_remaining), score)


if __name__ == "__main__":
    main(sys.argv[1], **parse_overrides(sys.argv[2:]))
