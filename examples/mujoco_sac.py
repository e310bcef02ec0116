"""SAC on MuJoCo.    python examples/mujoco_sac.py [env=Hopper-v5] [key=value ...]"""

import sys

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_safe import SafeSAC, parse_overrides

settings = {"env": "HalfCheetah-v5", "total_timesteps": 100_000, "save_path": "runs/mujoco_sac", "seed": 0}
settings |= {"learning_starts": 5000, **parse_overrides(sys.argv[1:])}
env_id, total_timesteps, save_path = (settings.pop(key) for key in ("env", "total_timesteps", "save_path"))

model = SafeSAC("MlpPolicy", env_id, **settings)
model.learn(int(total_timesteps), progress_bar=True)
model.save(save_path)

score, score_std = evaluate_policy(model, make_vec_env(env_id, seed=1), n_eval_episodes=5)
print(f"Score: {score:.0f} +/- {score_std:.0f}. Saved as {save_path}.")
