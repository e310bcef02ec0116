"""Train under VecNormalize, then score the best model in a new process, from its zip alone.

python examples/best_model.py [env=Hopper-v5] [key=value ...]
python examples/best_model.py model=runs/best_model/best_model.zip
"""

import subprocess
import sys

from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import SafePPO, parse_overrides

settings = {"env": "CartPole-v1", "total_timesteps": 20_000, "eval_freq": 4000, "folder": "runs/best_model", "seed": 0}
settings |= parse_overrides(sys.argv[1:])
env_id, total_timesteps, eval_freq, output_directory = (
    settings.pop(key) for key in ("env", "total_timesteps", "eval_freq", "folder")
)

if "model" in settings:
    model = SafePPO.load(settings["model"])
    score, score_std = evaluate_policy(model, model.normalized(make_vec_env(env_id, seed=1)))
    print(f"Score: {score:.0f} +/- {score_std:.0f}, from {settings['model']} alone.")
else:
    model = SafePPO("MlpPolicy", VecNormalize(make_vec_env(env_id)), **settings)
    # EvalCallback keeps this env's statistics synchronized with the training env's.
    callback = EvalCallback(
        model.normalized(make_vec_env(env_id)), eval_freq=eval_freq, best_model_save_path=output_directory
    )
    model.learn(int(total_timesteps), callback)
    subprocess.run([sys.executable, __file__, f"env={env_id}", f"model={output_directory}/best_model.zip"], check=True)
