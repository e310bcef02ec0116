"""SB3's code is recognized by its source, and not by its file or its name."""

import ast
import importlib.util
import inspect
import textwrap
from pathlib import Path

import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th

from sb3_safe.compat import library_code
from sb3_safe.compat.library_code import ImplementationCheck, is_defined_in, is_unmodified
from sb3_safe.compat.source_fingerprints import compute_fingerprint
from tests.helpers import ALL, build_tiny_model, flatten_weights, get_sb3_class


def fingerprint_source(source):
    return compute_fingerprint(ast.parse(source).body[0])


def test_fingerprint_ignores_docstrings_annotations_and_layout():
    expected = fingerprint_source("def f(x, y=0):\n    return f'{x:.2f} of {y}', x + 1")
    restyled = 'def f(x: int, y = 0) -> str:\n  "Text."\n  return (f"{x:.2f} "  # Comment\n f"of {y}", x+1)'
    assert fingerprint_source(restyled) == expected == "8c4b4c751091"
    for old, new in (("y=0", "y=False"), ("+ 1", "+ 1.0"), ("+", "-"), (".2f", ".3f")):
        assert fingerprint_source("def f(x, y=0):\n    return f'{x:.2f} of {y}', x + 1".replace(old, new)) != expected


@pytest.mark.parametrize("name", ALL)
def test_installed_release_is_recognized(name):
    for method_name in ("train", "collect_rollouts"):
        assert ImplementationCheck(get_sb3_class(name), method_name)(getattr(get_sb3_class(name), method_name))


def test_another_algorithms_train_is_not_the_expected_one():
    assert not ImplementationCheck(sb3.PPO, "train")(sb3_contrib.MaskablePPO.train)


def test_replaced_helper_is_a_modification_until_it_is_restored(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(th.nn.functional, "smooth_l1_loss", th.nn.functional.l1_loss)
        assert not is_unmodified(sb3.DQN.train) and is_unmodified(sb3.PPO.train)
    assert is_unmodified(sb3.DQN.train)


@pytest.mark.parametrize("location", ["file", "memory"])
@pytest.mark.parametrize("fast", [True, False])
def test_edited_train_runs_unchanged_with_one_warning(location, fast, monkeypatch, tmp_path):
    module, edit = inspect.getmodule(sb3.A2C), ("F.mse_loss(", "F.l1_loss(")
    if location == "file":
        path = tmp_path / "a2c.py"
        path.write_text(Path(module.__file__).read_text("utf-8").replace(*edit), "utf-8")
        monkeypatch.setattr(library_code, "SB3_DIRECTORIES", (*library_code.SB3_DIRECTORIES, str(tmp_path)))
        spec = importlib.util.spec_from_file_location("a2c", path)
        spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
        train = edited.A2C.train
    else:
        source, namespace = textwrap.dedent(inspect.getsource(sb3.A2C.train)).replace(*edit), {}
        exec(compile(source, module.__file__, "exec"), vars(module), namespace)
        train = namespace["train"]
    unedited = flatten_weights(build_tiny_model("A2C", cls=sb3.A2C).learn(64))
    monkeypatch.setattr(sb3.A2C, "train", train)
    monkeypatch.setattr(library_code, "_definitions", {})
    with pytest.warns(UserWarning, match="source of train .* differs") as caught:
        actual = flatten_weights(build_tiny_model("A2C", fast=fast).learn(64))
    expected = flatten_weights(build_tiny_model("A2C", cls=sb3.A2C).learn(64))
    assert len(caught) == 1 and th.allclose(actual, expected, 0, 1e-6 if fast else 0)
    assert not th.allclose(expected, unedited, 0, 1e-5)


def test_class_from_type_is_not_in_the_module_that_it_claims():
    assert is_defined_in(sb3.PPO, ["stable_baselines3"])
    assert not is_defined_in(type("ABC", (sb3.PPO,), {}), ["abc"])
