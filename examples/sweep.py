"""Five seeds of A2C with a learning rate that is too high for some of them, as input for the report of a sweep.

python examples/sweep.py [key=value ...] && python -m sb3_safe report runs/sweep
"""

import sys

from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.logger import configure

from sb3_safe import SafeA2C, parse_overrides

settings = {"total_timesteps": 40_000, "output_directory": "runs/sweep", "seed_count": 5, "learning_rate": 2e-3}
settings |= parse_overrides(sys.argv[1:])
total_timesteps, output_directory = int(settings.pop("total_timesteps")), settings.pop("output_directory")

for seed in range(settings.pop("seed_count")):
    run_directory = f"{output_directory}/seed_{seed}"
    model = SafeA2C("MlpPolicy", "CartPole-v1", seed=seed, **settings)
    model.set_logger(configure(run_directory, ["csv"]))
    model.learn(total_timesteps, CheckpointCallback(max(total_timesteps // 10, 1), run_directory), log_interval=50)
