"""Run SB3's and sb3-contrib's own tests with the Safe classes, and print for each failure whether plain SB3 fails too.

    python upstream/compare.py [--output-directory runs/upstream] [--exact] [pytest arguments]

The tests come from the source packages of the installed versions, and need pygame-ce and pytest-env.
``--exact`` makes ``fast=False`` the default.
"""

import argparse
import os
import subprocess
import sys
import tarfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

EXACT_MODE_SCRIPT = """import pytest
from sb3_safe.algorithms.base import SafeAlgorithm
SafeAlgorithm.__init__.__kwdefaults__["fast"] = False
pytest.console_main()"""


def download_tests(package: str, output_directory: Path) -> Path:
    """Unpack a package's tests and pytest settings, but not its source, so that the installed one is tested."""
    root = output_directory / f"{package}-{version(package)}"
    if not root.exists():
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", package]
        subprocess.run([*command, "-d", str(output_directory), f"{package}=={version(package)}"], check=True)
        with tarfile.open(f"{root}.tar.gz") as archive:
            members = [item for item in archive if Path(item.name).parts[1:2] in (("tests",), ("pyproject.toml",))]
            archive.extractall(output_directory, members, filter="data")
    return root


def run_tests(root: Path, label: str, python: list[str], *arguments: str) -> dict[str, tuple[str, str]]:
    """Run one suite, write its log as ``label``, and return each test's outcome and message."""
    command = [sys.executable, *python, "-q", "-m", "not expensive", f"--junitxml={label}.xml", *arguments]
    with open(root / f"{label}.log", "w") as log:
        subprocess.run(command, cwd=root, env={**os.environ, "OMP_NUM_THREADS": "1"}, stdout=log, stderr=log)
    results = {}
    for case in ElementTree.parse(root / f"{label}.xml").iter("testcase"):
        outcome = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        name = f"{case.get('classname').replace('.', '/')}.py::{case.get('name')}".replace("Safe", "")
        results[name] = ("passed", "") if outcome is None else (outcome.tag, outcome.get("message", ""))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output-directory", type=Path, default=Path("runs/upstream"))
    parser.add_argument("--exact", action="store_true")
    args, pytest_arguments = parser.parse_known_args()
    swapped_python = ["-m", "sb3_safe", "run", *(["-c", EXACT_MODE_SCRIPT] if args.exact else ["-m", "pytest"])]
    for package in ("stable_baselines3", "sb3_contrib"):
        root = download_tests(package, args.output_directory.resolve())
        safe_results = run_tests(root, "safe", swapped_python, *pytest_arguments)
        print(package, dict(Counter(outcome for outcome, _ in safe_results.values())), flush=True)
        failed = {name: message for name, (outcome, message) in safe_results.items() if outcome in ("failure", "error")}
        sb3_results = run_tests(root, "sb3", ["-m", "pytest"], *failed) if failed else {}
        for name, message in failed.items():
            print(f"  {name} (SB3: {sb3_results.get(name, ['not run'])[0]}): {message.partition(chr(10))[0][:150]}")


if __name__ == "__main__":
    main()
