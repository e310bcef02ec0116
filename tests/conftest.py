import gc
import multiprocessing
import signal
import sys

import pytest
import torch as th
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
    # The explain phase traces the test, which the engine takes for a debugger.
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
)
settings.load_profile("seeded")
th.set_num_threads(1)
# At the default threshold, garbage collection takes a twentieth of the time.
gc.set_threshold(50_000)
# A shell starts background jobs with Ctrl-C ignored, and they pass that on.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, of which each full pass takes a quarter of a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _skip_posix_tests_on_windows(request, monkeypatch):
    """That is a test with the mark ``posix``, and any that turns out to ask for ``fork``."""
    if sys.platform != "win32":
        return
    if request.node.get_closest_marker("posix"):
        pytest.skip("needs POSIX")
    get = multiprocessing.get_context
    monkeypatch.setattr(
        multiprocessing,
        "get_context",
        lambda method=None: pytest.skip("needs fork") if method == "fork" else get(method),
    )
