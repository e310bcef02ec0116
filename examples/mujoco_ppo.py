"""PPO with VecNormalize on MuJoCo.    python examples/mujoco_ppo.py [env=Walker2d-v5] [key=value ...]"""

import sys

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import SafePPO, parse_overrides

settings = {"env": "Hopper-v5", "total_timesteps": 300_000, "save_path": "runs/mujoco_ppo", "seed": 0}
settings |= parse_overrides(sys.argv[1:])
env_id, total_timesteps, save_path = (settings.pop(key) for key in ("env", "total_timesteps", "save_path"))

env = VecNormalize(make_vec_env(env_id), gamma=settings.get("gamma", 0.99))
model = SafePPO("MlpPolicy", env, **settings)
model.learn(int(total_timesteps), progress_bar=True)
model.save(save_path)

score, score_std = evaluate_policy(model, model.normalized(make_vec_env(env_id)))
print(f"Score: {score:.0f} +/- {score_std:.0f}. Saved as {save_path}.")
