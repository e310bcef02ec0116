"""Simulated kills, envs and checkpoint queries for the resume tests."""

import json
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

from sb3_safe import AutoResumeCallback
from sb3_safe.callbacks.resume import history


class SimulatedKill(BaseException):
    """Simulates SIGKILL, on which nothing can be saved."""


def simulate_kill(_):
    raise SimulatedKill


class KillCallback(BaseCallback):
    """Simulates a kill after step ``kill_at``, which is stored under another name so that it is not a setting."""

    def __init__(self, kill_at):
        super().__init__()
        self.is_kill_step = kill_at.__eq__

    def _on_step(self):
        return not self.is_kill_step(self.n_calls) or simulate_kill(None)


def simulate_restart():
    """Clear this process's history of earlier calls of learn."""
    history._HISTORIES.clear()


def raise_error(_):
    raise ConnectionError


def train(model, total=192, kill_at=0, callbacks=(), run_id=None, **kwargs):
    """Train to the end, or until step ``kill_at`` of the whole run."""
    with suppress(SimulatedKill):
        resume_callback = AutoResumeCallback("run", 32, run_id=run_id)
        model.learn(total, [resume_callback, *callbacks, KillCallback(kill_at)], **kwargs)
    return model


def read_checkpoint_timesteps():
    manifests = sorted(Path("run").glob("checkpoint-*/manifest.json"))
    return [json.loads(path.read_text())["run"]["timesteps"] for path in manifests]


def get_newest_timesteps():
    return read_checkpoint_timesteps()[-1]


class StepCounter(gym.Wrapper):
    step_total = 0

    def step(self, action):
        self.step_total += 1 + self.unwrapped.name
        return super().step(action)

    def state_dict(self):
        return {"step_total": self.step_total}

    def load_state_dict(self, state):
        self.step_total = state["step_total"]
