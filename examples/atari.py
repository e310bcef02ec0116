"""PPO on ALE's native vector env, with RL Zoo's hyperparameters. Run it again after a kill, and it resumes.

    python examples/atari.py [env=ALE/Pong-v5] [total_timesteps=1e7] [output_directory=runs/atari] [key=value ...]

Each row of ``progress.csv`` has ``time/total_timesteps`` and ``rollout/ep_rew_mean``, the mean score of recent games.
"""

import sys

import ale_py
import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import LinearSchedule

from sb3_safe import AutoResumeCallback, GymnasiumVecEnv, SafePPO, parse_overrides

gym.register_envs(ale_py)
settings = {
    "env": "ALE/Pong-v5",
    "n_envs": 8,
    "total_timesteps": 10_000_000,
    "output_directory": "runs/atari",
    "save_freq": 100_000,
    "n_eval_episodes": 8,
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": LinearSchedule(2.5e-4, 0, end_fraction=1),
    "clip_range": LinearSchedule(0.1, 0, end_fraction=1),
    "ent_coef": 0.01,
    "seed": 0,
    **parse_overrides(sys.argv[1:]),
}
env_id, n_envs, output_directory = (settings.pop(key) for key in ("env", "n_envs", "output_directory"))
save_path = settings.pop("save_path", f"{output_directory}/model")
total_timesteps, save_freq, n_eval_episodes = (
    int(settings.pop(key)) for key in ("total_timesteps", "save_freq", "n_eval_episodes")
)


def create_env(env_count: int) -> GymnasiumVecEnv:
    """With these two arguments, ALE's preprocessing is that of NoFrameskip-v4 under AtariWrapper and VecFrameStack."""
    return GymnasiumVecEnv(gym.make_vec(env_id, env_count, repeat_action_probability=0.0, episodic_life=True))


model = SafePPO("CnnPolicy", create_env(n_envs), **settings)
model.set_logger(configure(output_directory, ["stdout", "csv"]))
model.learn(total_timesteps, AutoResumeCallback(output_directory, save_freq))
model.save(save_path)

evaluation_env = create_env(min(n_envs, n_eval_episodes))
evaluation_env.seed(1000)
mean_score, score_std = evaluate_policy(model, evaluation_env, n_eval_episodes, deterministic=False)
print(f"Score: {mean_score:.1f} +/- {score_std:.1f}. Saved as {save_path}.")
