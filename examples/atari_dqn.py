"""DQN on Atari with a replay buffer of a million transitions in 6.6 GiB, where SB3's takes 53 GiB.

    python examples/atari_dqn.py [env=ALE/Pong-v5] [output_directory=runs/atari_dqn] [key=value ...]

The other hyperparameters are RL Zoo's. Run it again after a kill, and it resumes. Each checkpoint contains the buffer.
"""

import sys

import ale_py
import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure

from sb3_safe import AutoResumeCallback, FrameStackReplayBuffer, GymnasiumVecEnv, SafeDQN, parse_overrides

gym.register_envs(ale_py)
settings = {
    "env": "ALE/Pong-v5",
    "total_timesteps": 10_000_000,
    "output_directory": "runs/atari_dqn",
    "save_freq": 500_000,
    "n_eval_episodes": 8,
    "buffer_size": 1_000_000,
    "learning_starts": 100_000,
    "target_update_interval": 1000,
    "exploration_final_eps": 0.01,
    "seed": 0,
    **parse_overrides(sys.argv[1:]),
}
env_id, output_directory = settings.pop("env"), settings.pop("output_directory")
total_timesteps, save_freq, n_eval_episodes = (
    int(settings.pop(key)) for key in ("total_timesteps", "save_freq", "n_eval_episodes")
)
atari_settings = {"repeat_action_probability": 0.0, "episodic_life": True}

env = gym.make_vec(env_id, 1, **atari_settings)
model = SafeDQN("CnnPolicy", env, replay_buffer_class=FrameStackReplayBuffer, **settings)
model.set_logger(configure(output_directory, ["stdout", "csv"]))
model.learn(total_timesteps, AutoResumeCallback(output_directory, save_freq, keep=2))
model.save(f"{output_directory}/model")

evaluation_env = GymnasiumVecEnv(gym.make_vec(env_id, 1, **atari_settings))
evaluation_env.seed(1000)
mean_score, score_std = evaluate_policy(model, evaluation_env, n_eval_episodes, deterministic=False)
print(f"Score: {mean_score:.1f} +/- {score_std:.1f}. Saved as {output_directory}/model.")
