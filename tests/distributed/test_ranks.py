"""Real ranks on loopback. The cases are in ``cases.py``, and several share one launch."""

import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th

from sb3_safe import SafePPO
from tests.distributed import cases
from tests.helpers import ROOT, build_tiny_model, create_tracer_envs
from tests.processes import read_output, run_forked_python, start_python

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# torch's builds for Windows lack libuv.
TRANSPORT_VARIABLES = {"USE_LIBUV": "0"} if sys.platform == "win32" else {"GLOO_SOCKET_IFNAME": LOOPBACK}
CASES = [name for name in vars(cases) if name.startswith("check_")]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_ranks(world_size, *arguments, **variables):
    """Start one process for each rank, with the variables that a launcher sets."""
    variables |= {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    with ExitStack() as stack:
        yield [
            stack.enter_context(start_python(*arguments, RANK=str(rank), **TRANSPORT_VARIABLES, **variables))
            for rank in range(world_size)
        ]


def run_ranks(world_size, *arguments, **variables):
    """Run ranks that must all succeed, and return their output in order of rank."""
    with start_ranks(world_size, *arguments, **variables) as processes, ThreadPoolExecutor(world_size) as pool:
        return "".join(pool.map(read_output, processes))


def run_torchrun(world_size, script, *arguments, max_restarts=0, **variables):
    """Run a script under torchrun. On Linux its ranks are forks, which need not import torch again."""
    options = [f"--nproc-per-node={world_size}", f"--max-restarts={max_restarts}"]
    options += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    options += ["--run-path", f"--start-method={'fork' if sys.platform == 'linux' else 'spawn'}"]
    command = ["-m", "torch.distributed.run", *options, script, *arguments]
    return run_forked_python(*command, **TRANSPORT_VARIABLES, **variables)


def test_two_rank_cases_pass():
    run_ranks(2, "-m", cases.__name__, *CASES)
    assert len(CASES) > 15 and all(Path(f"{name}-{rank}.pt").exists() for name in CASES for rank in range(2))


def test_three_ranks_equal_one_process_and_name_a_hung_rank():
    run_ranks(3, "-m", cases.__name__, *CASES[:2], "run_with_hung_rank")
    assert len(list(Path().glob("*.pt"))) == 9


def test_user_defined_group_keeps_its_backend_device_and_timeout():
    run_ranks(2, "-m", cases.__name__, "run_in_user_defined_group", LOCAL_RANK="0")


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "60", True])
def test_invalid_rank_timeout_is_rejected(seconds):
    with pytest.raises(ValueError, match="rank_timeout must be"):
        build_tiny_model("PPO", distributed=True, rank_timeout=seconds)


@pytest.mark.parametrize("rank", ["0", "1"])
def test_rank_timeout_covers_the_rendezvous(monkeypatch, rank):
    variables = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="rendezvous failed with rank_timeout=1 s"):
        build_tiny_model("PPO", distributed=True, rank_timeout=1)


def test_rank_timeout_does_not_apply_to_the_default_group():
    run_ranks(2, "-m", cases.__name__, "run_with_short_rendezvous_timeout")


def test_dead_rank_stops_the_other_without_a_launcher():
    with start_ranks(2, "-m", cases.__name__, "run_until_rank_1_dies") as (rank_0, _):
        assert re.search(r"Another rank has died.*\(rank 1\)", read_output(rank_0, expected_exit_code=1))


def test_run_resumes_after_a_restart_and_with_another_world_size():
    run_torchrun(2, cases.__file__, "run_with_restart", max_restarts=1, TOTAL="256")
    first, second = (th.load(f"run_with_restart-{rank}.pt") for rank in range(2))
    assert first == second and first[:2] == [128, 256] and first[3] == pytest.approx(0.2 * 1.5**4)
    run_ranks(1, "-m", cases.__name__, "run_with_restart", TOTAL="320")
    assert th.load("run_with_restart-0.pt")[:3] == [256, 320, first[2] + 64]


def test_example_trains_and_saves():
    overrides = ["env=InvertedPendulum-v5", "total_timesteps=128", "n_steps=64", "folder=out"]
    assert run_ranks(2, ROOT / "examples/distributed.py", *overrides).count("Score: ") == 1
    loaded = SafePPO.load("out/model", gym.make("InvertedPendulum-v5"))
    with pytest.raises(RuntimeError, match="distributed=False"):
        loaded.learn(64)


def test_error_outside_torchrun_gives_the_launch_command():
    build_tiny_model("PPO").save("model")
    for create_model in (
        lambda: build_tiny_model("PPO", distributed=True),
        lambda: SafePPO.load("model", create_tracer_envs("PPO"), distributed=True),
    ):
        with pytest.raises(RuntimeError, match="torchrun --nproc-per-node"):
            create_model()
