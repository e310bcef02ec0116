"""Real Python processes that start in milliseconds, as forks of a server that has imported torch and SB3 once.

They take the arguments of ``python``: ``-m MODULE ...``, ``-c CODE ...`` or ``SCRIPT ...``. A test of the interpreter's
own startup or shutdown, or of the order of imports, needs ``tests.helpers.run_python``.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_ROOT = Path(__file__).parent.parent
# torch imports _dynamo with the first optimizer.
multiprocessing.set_forkserver_preload(["torch._dynamo", "pandas", "pytest", "sb3_safe.api"])


def _run_arguments(arguments, environment, output):
    os.setsid()
    # A full garbage collection would copy all of the server's pages.
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    first, *rest = arguments
    sys.path.insert(0, os.getcwd() if first in ("-m", "-c") else str(Path(first).parent))
    try:
        if first == "-m":
            sys.argv = rest
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            sys.argv, sys.modules["__main__"] = ["-c", *rest[1:]], types.ModuleType("__main__")
            exec(rest[0], vars(sys.modules["__main__"]))
        else:
            sys.argv = arguments
            runpy.run_path(first, run_name="__main__")
    except KeyboardInterrupt:
        # The interpreter ends in the same way.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    finally:
        # multiprocessing ends a fork with os._exit.
        atexit._run_exitfuncs()


class _ForkedProcess:
    """The part of ``subprocess.Popen`` that the tests use."""

    def __init__(self, arguments, environment):
        context = multiprocessing.get_context("forkserver")
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            self._process = context.Process(target=_run_arguments, args=(arguments, environment, writer))
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()


def _kill_process_tree(process):
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()


@contextmanager
def start_python(*arguments, new_interpreter=False, **variables):
    """Start a process in a session of its own, and kill it and its children at the end of the block.

    The process has ``pid``, ``poll``, ``wait``, ``kill``, and ``stdout``, which includes stderr.

    :param new_interpreter: Whether to start ``python`` itself, as on Windows
    :param variables: Additional environment variables
    """
    arguments, environment = list(map(str, arguments)), {**os.environ, "PYTHONPATH": str(_ROOT), **variables}
    if new_interpreter or sys.platform == "win32":
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], env=environment, **options)
    else:
        process = _ForkedProcess(arguments, environment)
    try:
        yield process
    finally:
        _kill_process_tree(process)
        process.wait()
        process.stdout.close()


def read_output(process, expected_exit_code=0, timeout=240):
    """Wait for a process to exit, assert its exit code, and return its output."""
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(process.stdout.read)
        try:
            exit_code = process.wait(timeout)
        finally:
            _kill_process_tree(process)
    assert exit_code == expected_exit_code, output.result()
    return output.result()


def run_forked_python(*arguments, **variables):
    """Run a process that must succeed, and return its stdout and stderr together."""
    with start_python(*arguments, **variables) as process:
        return read_output(process)
