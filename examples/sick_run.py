"""A run with a simulator that sometimes returns NaN and too large an entropy bonus, as input for report.

python examples/sick_run.py [key=value ...] && python -m sb3_safe report runs/sick
"""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor

from sb3_safe import SafePPO, parse_overrides


class OccasionalNaN(gym.ObservationWrapper):
    """Returns NaN about once in 4,000 steps."""

    def observation(self, observation: Any) -> Any:
        return observation * (np.nan if self.np_random.random() < 1 / 4000 else 1)


settings = {"total_timesteps": 100_000, "folder": "runs/sick", "seed": 0, "gamma": 0.9, "learning_rate": 1e-3}
settings |= {"ent_coef": 0.3, "n_steps": 1024, **parse_overrides(sys.argv[1:])}
total_timesteps, output_directory = int(settings.pop("total_timesteps")), settings.pop("folder")

model = SafePPO("MlpPolicy", OccasionalNaN(gym.make("Pendulum-v1")), **settings)
model.set_logger(configure(output_directory, ["csv"]))
model.learn(total_timesteps).save(f"{output_directory}/model")
print(f"Score: {evaluate_policy(model, Monitor(gym.make('Pendulum-v1')))[0]:.0f}. Faults: {dict(model.health.counts)}.")
