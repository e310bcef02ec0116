"""Train under VecNormalize, export the policy, and score it in a process that has ONNX Runtime but no torch.

python examples/export_onnx.py [env=Hopper-v5] [key=value ...]
"""

import subprocess
import sys
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_safe import SafePPO, parse_overrides

settings = {"env": "CartPole-v1", "total_timesteps": 20_000, "save_path": "runs/export_onnx/model", "seed": 0}
settings |= parse_overrides(sys.argv[1:])
env_id, total_timesteps, save_path = (settings.pop(key) for key in ("env", "total_timesteps", "save_path"))

model = SafePPO("MlpPolicy", VecNormalize(make_vec_env(env_id)), **settings).learn(int(total_timesteps))
Path(save_path).parent.mkdir(parents=True, exist_ok=True)
model.save(save_path)
model.export(f"{save_path}.onnx")
subprocess.run([sys.executable, Path(__file__).with_name("onnx_inference.py"), f"{save_path}.onnx", env_id], check=True)
