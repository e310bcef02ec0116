"""What the guards cost: the CPU time of each Safe class over SB3's on a healthy run, with ``fast`` off and on.

    python benchmarks/guards.py [ALGORITHM ...]

A few per cent are lost in the noise between processes. So the models live in one process, with one thread, and
take many short turns.
"""

import statistics
import sys
import time
import warnings

import torch as th
from tasks import CARTPOLE, CHEETAH, PENDULUM, SMALL, Task, create_model, get_algorithm

ROLLOUT = {"n_steps": 256}
TASKS = {
    task.algorithm: task
    for task in (
        *(Task("PPO", CHEETAH, 256, ROLLOUT), Task("MaskablePPO", CARTPOLE, 256, ROLLOUT)),
        Task(
            "RecurrentPPO", CARTPOLE, 32, {"n_steps": 32, "batch_size": 32, "policy_kwargs": {"lstm_hidden_size": 64}}
        ),
        *(Task("A2C", CARTPOLE, 1600), Task("TRPO", PENDULUM, 256, ROLLOUT)),
        *(Task("DQN", CARTPOLE, 1600), Task("QRDQN", CARTPOLE, 640), Task("SAC", CHEETAH, 20)),
        *(Task(name, PENDULUM, 20) for name in ("TD3", "DDPG", "TQC")),
        Task("CrossQ", PENDULUM, 72, SMALL),
    )
}
TURNS = 15

th.set_num_threads(1)
warnings.simplefilter("ignore")
print("| Algorithm | Time over SB3's, fast=False | Speed over SB3's, fast=True |\n|---|---|---|")
for name in sys.argv[1:] or TASKS:
    task = TASKS[name]
    settings = [("sb3", {}), ("safe", {"fast": False}), ("safe", {"fast": True})]
    models = [create_model(get_algorithm(library, name), task, ours) for library, ours in settings]
    seconds: list[list[float]] = [[], [], []]
    for turn in range(-1, TURNS):
        for index in sorted(range(3), reverse=turn % 2):
            # The same random stream keeps them all on the same work.
            models[index].set_random_seed(turn + 1)
            start = time.process_time()
            models[index].learn(task.steps if turn >= 0 else 120, reset_num_timesteps=False)
            seconds[index] += [time.process_time() - start] * (turn >= 0)
    exact, fast = (statistics.median(map(float.__truediv__, ours, seconds[0])) for ours in seconds[1:])
    print(f"| {name} | {exact - 1:+.1%} | {1 / fast:.2f}x |", flush=True)
