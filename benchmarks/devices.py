"""PPO on the GPU against PPO on the CPU, by the size of the job. The limits of ``device="auto"`` come from this table.

python benchmarks/devices.py
"""

import time
import warnings

import gymnasium as gym

from sb3_safe import PPO

# The width of the two hidden layers, the minibatch size and the number of envs.
SIZES = [
    *((width, 64, 1) for width in (64, 256, 384, 512)),
    *((64, batch_size, 32) for batch_size in (256, 1024, 4096)),
    *((256, batch_size, 32) for batch_size in (64, 256, 1024)),
    (64, 64, 256),
]


def measure_seconds(model: PPO) -> float:
    """Return the time of the faster of two rollouts with their updates, after one to warm up."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        model.learn(1, reset_num_timesteps=False)
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Weights | Minibatch | Envs | GPU over CPU |\n|---|---|---|---|")
    for width, batch_size, env_count in SIZES:
        settings = {"batch_size": batch_size, "n_steps": max(4 * batch_size, 512) // env_count}
        models = [
            PPO(
                "MlpPolicy",
                gym.make_vec("CartPole-v1", env_count),
                device=device,
                policy_kwargs={"net_arch": [width] * 2},
                **settings,
            )
            for device in ("cpu", "cuda")
        ]
        cpu_seconds, gpu_seconds = map(measure_seconds, models)
        weight_count = sum(parameter.numel() for parameter in models[0].policy.parameters())
        print(f"| {weight_count:,} | {batch_size:,} | {env_count} | {cpu_seconds / gpu_seconds:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
