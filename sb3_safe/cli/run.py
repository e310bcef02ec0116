"""Runs unchanged code with the Safe classes, by replacing this process with a plain ``python``.

The arguments, exit status, signals and tracebacks are therefore Python's own. ``startup/sitecustomize.py`` then
replaces the classes.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_STARTUP_DIRECTORY = str(Path(__file__).with_name("startup"))
# With these, Python ignores PYTHONPATH or does not import sitecustomize.
_UNSUPPORTED_FLAGS = ("E", "I", "S")


def run_script(arguments: list[str]) -> int:
    """Execute ``python ARGUMENTS`` in place of this process. On Windows it runs as a child, and its status is returned.

    :param arguments: Interpreter options, then a script, ``-m MODULE`` or ``-c CODE``, and then its arguments
    """
    arguments = [*_get_interpreter_options(), *arguments]
    if flag := next((flag for flag in _iterate_flags(arguments) if flag in _UNSUPPORTED_FLAGS), None):
        raise ValueError(
            f"Python's option -{flag} would leave SB3's classes in place, because run installs the Safe classes "
            "through PYTHONPATH and sitecustomize. Do not use -E, -I or -S."
        )
    command = [sys.executable, *arguments]
    python_path = os.pathsep.join(filter(None, [_STARTUP_DIRECTORY, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": python_path, "SB3_SAFE_PREFIX": sys.prefix}
    if sys.platform != "win32":
        os.execve(sys.executable, command, environment)
    # On Windows, exec returns to the shell immediately. Ctrl-C reaches both processes, and the script handles it.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    return subprocess.call(command, env=environment)


def _iterate_flags(arguments: list[str]) -> Iterator[str]:
    """Yield the one-letter options that Python reads from its command line. Those of the script are not included."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-", "--") or not argument.startswith("-"):
            return
        if argument.startswith("--"):
            if argument == "--check-hash-based-pycs":
                next(remaining, None)
            continue
        for end, flag in enumerate(argument[1:], start=2):
            if flag in "cm":
                return
            if flag in "WX":
                # The value is the rest of this argument, or else the next one.
                if end == len(argument):
                    next(remaining, None)
                break
            yield flag


def _get_interpreter_options() -> list[str]:
    """Return the options that precede ``-m sb3_safe``, such as ``-u``."""
    if getattr(sys.modules["__main__"].__spec__, "name", None) != "sb3_safe.__main__":
        return []  # Another program has called main.
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    module_option = module.removesuffix("sb3_safe") or options.pop()
    return [*options, module_option.removesuffix("m")] if module_option != "-m" else options
