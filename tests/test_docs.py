"""Every code block in the README and the docs runs, and every link resolves."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_safe
from tests.distributed.test_ranks import find_free_port
from tests.helpers import ROOT
from tests.processes import run_forked_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name} {number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_code_block_runs(name):
    language, code = BLOCKS[name]
    # The newest Python may have no wheels of these.
    for keyword, module_name in (("onnx", "onnxruntime"), ("ale_py", "ale_py")):
        if keyword in code and importlib.util.find_spec(module_name) is None:
            pytest.skip(f"needs {module_name}")
    if language == "python":
        Path("block.py").write_text(code)
        run_forked_python(Path("block.py").resolve())
        return
    assert language == "sh"
    if sys.platform == "win32":
        pytest.skip("needs bash")
    Path("examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PET_MASTER_PORT": str(find_free_port())}
    result = subprocess.run(["bash", "-ec", code], env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_reference_lists_all_public_names():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [name for name in sb3_safe.__all__ if f"`{name}" not in reference] == []
