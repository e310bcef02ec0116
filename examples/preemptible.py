"""A job that can be stopped at any moment. A rerun continues from its last checkpoint.

    python examples/preemptible.py [folder=runs/preemptible] [key=value ...]

Under Slurm, submit it with ``sbatch --requeue``.
"""

import sys

from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure

from sb3_safe import AutoResumeCallback, SafePPO, SafeSubprocVecEnv, parse_overrides

if __name__ == "__main__":
    settings = {"env": "CartPole-v1", "folder": "runs/preemptible", "total_timesteps": 200_000, "n_steps": 1024}
    settings |= {"seed": 0, **parse_overrides(sys.argv[1:])}
    env_id, output_directory, total_timesteps = (settings.pop(key) for key in ("env", "folder", "total_timesteps"))

    env = make_vec_env(env_id, 2, vec_env_cls=SafeSubprocVecEnv, vec_env_kwargs={"step_timeout": 60})
    eval_env = make_vec_env(env_id, seed=1)
    model = SafePPO("MlpPolicy", env, **settings)
    model.set_logger(configure(output_directory, ["stdout", "csv"]))
    callbacks = [
        AutoResumeCallback(output_directory, 10_000, save_interval_seconds=600),
        EvalCallback(eval_env, best_model_save_path=output_directory),
    ]
    model.learn(int(total_timesteps), callbacks)
    model.save(f"{output_directory}/model")
    print(f"Score: {evaluate_policy(model, eval_env)[0]:.0f}. Saved in {output_directory}.")
