import re

from sb3_safe.compat import torch_internals
from tests.compat import renamed
from tests.helpers import ROOT
from tests.processes import run_forked_python


def test_installed_torch_has_every_private_name():
    assert torch_internals.MISSING == []


def test_no_other_module_uses_a_private_name_of_torch():
    qualified_pattern = (
        r"\b(?:th|torch|nn|dist|Tensor|Optimizer|aten)(?:\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
    )
    # The engine compares the names of recorded operations with strings, which accesses no attribute of torch.
    names = [name for name in renamed.NAMES if not name.startswith(("_fused", "_foreach", "_timeout"))]
    attribute_pattern = rf"(?<!self)[.\"](?:{'|'.join(names)})\b"
    matches = [
        (path.name, match)
        for path in (ROOT / "sb3_safe").rglob("*.py")
        if path.name != "torch_internals.py"
        for match in re.findall(f"{qualified_pattern}|{attribute_pattern}", path.read_text("utf-8"))
    ]
    assert matches == []


def test_missing_name_disables_the_fast_path_with_one_warning_and_keeps_sb3s_weights():
    assert run_forked_python(renamed.__file__).split() == renamed.NAMES and len(renamed.NAMES) > 25
