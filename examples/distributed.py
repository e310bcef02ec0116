"""One policy on several ranks, restarted from its checkpoint if one of them dies.

torchrun --nproc-per-node 2 --max-restarts 3 examples/distributed.py [key=value ...]
"""

import os
import sys

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import AutoResumeCallback, SafePPO, parse_overrides

settings = {"env": "HalfCheetah-v5", "folder": "runs/distributed", "total_timesteps": 500_000, "seed": 0}
settings |= {"verbose": 1, **parse_overrides(sys.argv[1:])}
env_id, output_directory, total_timesteps = (settings.pop(key) for key in ("env", "folder", "total_timesteps"))

env = VecNormalize(make_vec_env(env_id))
model = SafePPO("MlpPolicy", env, distributed=True, **settings)
model.learn(int(total_timesteps), AutoResumeCallback(output_directory, 50_000))
model.save(f"{output_directory}/model")

if os.environ["RANK"] == "0":
    env.save(f"{output_directory}/vecnormalize.pkl")
    env.training = False
    print(f"Score: {evaluate_policy(model, env, 5)[0]:.0f}. Saved in {output_directory}.")
