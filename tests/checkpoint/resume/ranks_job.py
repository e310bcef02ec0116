"""Two ranks, of which only rank 1 requests checkpoints: first by ``save_interval_seconds``, and then by a signal."""

import os
import signal

from sb3_safe import AutoResumeCallback
from tests.helpers import CallAt, build_tiny_model

if __name__ == "__main__":
    is_rank_0 = os.environ["RANK"] == "0"
    callback = AutoResumeCallback("run", save_interval_seconds=1e9 if is_rank_0 else 1e-9, keep=9)

    def disable_interval(_):
        callback.save_interval_seconds = 1e9

    def send_signal(_):
        if not is_rank_0:
            signal.raise_signal(signal.SIGUSR1)

    build_tiny_model("PPO", distributed=True).learn(
        6400, [callback, CallAt(20, disable_interval), CallAt(40, send_signal)]
    )
