"""Score an exported policy. This needs only gymnasium and onnxruntime.

python examples/onnx_inference.py POLICY.onnx ENV_ID
"""

import sys

import gymnasium as gym
import numpy as np
import onnxruntime

policy_path, env_id = sys.argv[1:]
session, env = onnxruntime.InferenceSession(policy_path), gym.make(env_id)

returns = np.zeros(10)
for episode in range(len(returns)):
    observation, _ = env.reset(seed=episode)
    terminated = truncated = False
    while not (terminated or truncated):
        [actions] = session.run(["action"], {"observation": observation[None]})
        observation, reward, terminated, truncated, _ = env.step(actions[0])
        returns[episode] += reward

print(f"Score: {returns.mean():.0f} +/- {returns.std():.0f}. torch imported: {'torch' in sys.modules}.")
