"""PPO on CartPole.    python examples/cartpole.py [key=value ...]"""

import sys

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_safe import SafePPO, parse_overrides

settings = {"total_timesteps": 60_000, "save_path": "runs/cartpole", "seed": 0, **parse_overrides(sys.argv[1:])}
total_timesteps, save_path = int(settings.pop("total_timesteps")), settings.pop("save_path")

model = SafePPO("MlpPolicy", "CartPole-v1", **settings)
model.learn(total_timesteps, progress_bar=True)
model.save(save_path)

score, score_std = evaluate_policy(model, make_vec_env("CartPole-v1", seed=1))
print(f"Score: {score:.0f} +/- {score_std:.0f} of 500. Saved as {save_path}.")
