"""Memory and CPU time of FrameStackReplayBuffer beside SB3's ReplayBuffer, on Breakout under a random policy.

python benchmarks/frame_stack.py [--rounds 5] [--buffer-sizes 1000 20000]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_safe import FrameStackReplayBuffer, GymnasiumVecEnv, SafeDQN
from sb3_safe.buffers.memory import compute_buffer_bytes

gym.register_envs(ale_py)
BUFFER_CLASSES = (ReplayBuffer, FrameStackReplayBuffer)


def create_env() -> GymnasiumVecEnv:
    """Return one Breakout env, whose episodes are single lives of about 40 steps."""
    return GymnasiumVecEnv(gym.make_vec("ALE/Breakout-v5", 1, repeat_action_probability=0.0, episodic_life=True))


def generate_transitions(env: GymnasiumVecEnv) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments of ``ReplayBuffer.add``."""
    generator = np.random.default_rng(0)
    env.seed(0)
    observations = env.reset()
    while True:
        actions = generator.integers(4, size=1)
        new_observations, rewards, dones, infos = env.step(actions)
        next_observations = infos[0]["terminal_observation"][None] if dones[0] else new_observations
        yield observations, next_observations, actions, rewards, dones, infos
        observations = new_observations


def measure_microseconds(function: Callable[[], object], call_count: int) -> float:
    """Return the CPU time per call."""
    start_time = time.process_time()
    for _ in range(call_count):
        function()
    return (time.process_time() - start_time) / call_count * 1e6


def measure_buffer(buffer: ReplayBuffer, transitions: Iterator[tuple[Any, ...]]) -> list[float]:
    """Fill ``buffer``, and return the microseconds per ``add`` and per ``sample``, and its MiB."""
    add_time = measure_microseconds(lambda: buffer.add(*next(transitions)), buffer.buffer_size)
    return [add_time, measure_microseconds(partial(buffer.sample, 32), 300), compute_buffer_bytes(buffer) / 2**20]


def print_row(label: str, values: np.ndarray) -> None:
    """Print the medians of ``values``, whose shape is ``(rounds, 2)``, and the median ratio."""
    sb3_value, our_value = np.median(values, axis=0)
    print(f"| {label} | {sb3_value:,.0f} | {our_value:,.0f} | {np.median(values[:, 1] / values[:, 0]):.2f} |")


def main() -> None:
    """Print the table. The two classes alternate in each round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--buffer-sizes", type=int, nargs="+", default=[1000, 20_000])
    args = parser.parse_args()
    th.set_num_threads(1)
    env = create_env()
    transitions = list(islice(generate_transitions(env), 1000))
    print("| Measurement | `ReplayBuffer` | `FrameStackReplayBuffer` | Ratio |\n|---|---|---|---|")
    for buffer_size in args.buffer_sizes:
        arguments = (buffer_size, env.observation_space, env.action_space, "cpu")
        results = np.array(
            [
                [measure_buffer(cls(*arguments), cycle(transitions)) for cls in BUFFER_CLASSES]
                for _ in range(args.rounds)
            ]
        )
        for index, name in enumerate(["`add`, µs", "`sample(32)`, µs", "Memory, MiB"]):
            print_row(f"{name}, {buffer_size:,} transitions", results[..., index])

    settings = {"buffer_size": 2000, "learning_starts": 1000, "seed": 0, "device": "cpu"}
    models = [SafeDQN("CnnPolicy", create_env(), replay_buffer_class=cls, **settings) for cls in BUFFER_CLASSES]
    learn_calls = [partial(model.learn(1100).learn, 200, reset_num_timesteps=False) for model in models]
    times = [[measure_microseconds(learn, 1) / 200 for learn in learn_calls] for _ in range(args.rounds)]
    print_row("`SafeDQN.learn`, µs per timestep", np.array(times))


if __name__ == "__main__":
    main()
