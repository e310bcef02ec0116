"""Writes the table of SB3's source fingerprints.

    python scripts/fingerprints.py [stable-baselines3==VERSION sb3-contrib==VERSION]

It downloads the wheels of the releases in the table and of those given, and prints each function whose source is new.
Compare those functions with our replacements before you commit the table: it declares them equivalent.
"""

import ast
import json
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sb3_safe.compat.source_fingerprints import TABLE_PATH, compute_fingerprint


def iterate_functions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """Yield the qualified name and the definition of each function and method.

    :param scope: A parsed module, or a class in one
    :param prefix: The qualified name of ``scope``, with a final dot
    """
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from iterate_functions(node, f"{prefix}{node.name}.")


def iterate_fingerprints(requirement: str) -> Iterator[tuple[str, str]]:
    """Yield the qualified name and the fingerprint of each function in a release, such as ``sb3-contrib==2.9.0``."""
    with tempfile.TemporaryDirectory() as directory:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", directory, requirement], check=True)
        with zipfile.ZipFile(next(Path(directory).iterdir())) as wheel:
            sources = [wheel.read(name) for name in wheel.namelist() if name.endswith(".py")]
    for source in sources:
        for name, node in iterate_functions(ast.parse(source)):
            yield name, compute_fingerprint(node)


def main() -> None:
    table = json.loads(TABLE_PATH.read_text("utf-8"))
    releases, fingerprints = sorted({*table["releases"], *sys.argv[1:]}), defaultdict(set)
    for release in releases:
        for name, fingerprint in iterate_fingerprints(release):
            if fingerprint not in {*fingerprints[name], *table["fingerprints"].get(name, "").split()}:
                print(f"{release}: {name}")
            fingerprints[name].add(fingerprint)
    rows = {name: " ".join(sorted(fingerprints[name])) for name in sorted(fingerprints)}
    TABLE_PATH.write_text(json.dumps({"releases": releases, "fingerprints": rows}, indent=0) + "\n", "utf-8")


if __name__ == "__main__":
    main()
