"""PPO with and without a zero-advantage mask.    python examples/zero_advantage.py [rtol=0.05] [key=value ...]"""

import sys
import time

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_safe import SafePPO, ZeroAdvantageMaskCallback, parse_overrides

settings = {"env": "CartPole-v1", "rtol": 0.05, "total_timesteps": 60_000, "save_path": "runs/zero_advantage"}
settings |= {"seed": 0, **parse_overrides(sys.argv[1:])}
env_id, rtol, total_timesteps, save_path = (
    settings.pop(key) for key in ("env", "rtol", "total_timesteps", "save_path")
)

for enforce in (False, True):
    model, mask = SafePPO("MlpPolicy", env_id, **settings), ZeroAdvantageMaskCallback(rtol=rtol, enforce=enforce)
    start_time = time.process_time()
    model.learn(int(total_timesteps), mask)
    seconds = time.process_time() - start_time
    score, _ = evaluate_policy(model, make_vec_env(env_id, seed=1))
    flagged = f"{model.sample_filter.detected.mean():.0%} of the last rollout {'masked' if enforce else 'detected'}"
    print(f"Score: {score:.0f} after {seconds:.1f} s of CPU time, with {flagged}.")
model.save(save_path)
