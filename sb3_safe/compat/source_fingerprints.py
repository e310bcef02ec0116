"""Recognizes a function of SB3's by its source.

A fingerprint is a hash of a function's syntax tree, without docstrings, annotations, comments or layout.
``source_fingerprints.json`` lists those of the supported releases, and ``scripts/fingerprints.py`` writes it.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import io
import json
from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import NamedTuple

TABLE_PATH = Path(__file__).with_suffix(".json")
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx"}


class Definition(NamedTuple):
    """A function or method of a supported release.

    :ivar qualified_name: Such as ``PPO.train``
    :ivar dotted_names: The names that its body reads, such as ``("F", "mse_loss")``
    """

    qualified_name: str
    dotted_names: frozenset[tuple[str, ...]]


def compute_fingerprint(node: ast.AST) -> str:
    """Return the fingerprint of a syntax tree. All supported versions of Python agree on it.

    :param node: A function's definition
    """
    return hashlib.sha256(repr(_normalize_node(node)).encode()).hexdigest()[:12]


def _normalize_node(node: object) -> object:
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):
        # Python 3.12 splits the literal parts of an f-string differently.
        text = "".join(str(part.value) for part in node.values if isinstance(part, ast.Constant))
        return text, [_normalize_node(part) for part in node.values if not isinstance(part, ast.Constant)]
    if isinstance(node, ast.AST):
        # A field that a later Python adds is empty in code that an earlier one can parse.
        fields = [(name, value) for name, value in ast.iter_fields(node) if value and name not in _IGNORED_FIELDS]
        return type(node).__name__, [(name, _normalize_node(value)) for name, value in fields]
    if isinstance(node, list):
        return [_normalize_node(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def find_definition(code: CodeType) -> Definition | None:
    """Return the definition that contains a code object, or None if no supported release has that source.

    :param code: The code of a function in one of SB3's files, or of a lambda or comprehension inside one
    """
    try:
        lines, enclosing_functions = _read_file(code.co_filename)
        # The file may differ from what is running, so its compiled form must hold this very code.
        name, first_line = enclosing_functions[code]
        block = "".join(inspect.getblock(lines[first_line - 1 :]))
        tree = ast.parse(f"if True:\n{block}" if block[0].isspace() else block)
        node = next(each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    except (ImportError, KeyError, OSError, StopIteration, SyntaxError):
        return None
    is_known = compute_fingerprint(node) in _load_table().get(name, "").split()
    return Definition(name, _find_dotted_names(node)) if is_known else None


@cache
def _load_table() -> dict[str, str]:
    return json.loads(TABLE_PATH.read_text("utf-8"))["fingerprints"]


@cache
def _read_file(path: str) -> tuple[list[str], dict[CodeType, tuple[str, int]]]:
    """Return a file's lines, and for each code object the qualified name and first line of its outermost function."""
    # The loader reads the same cached bytecode as the import did. Another patch release of Python may have compiled it.
    module = SourceFileLoader("", path).get_code("")
    assert module is not None
    scopes = [("", module)]
    enclosing_functions: dict[CodeType, tuple[str, int]] = {}
    for prefix, scope in scopes:
        for code in filter(inspect.iscode, scope.co_consts):
            if code.co_flags & inspect.CO_NEWLOCALS:
                enclosing_functions |= dict.fromkeys(_iterate_code(code), (prefix + code.co_name, code.co_firstlineno))
            else:
                scopes.append((f"{prefix}{code.co_name}.", code))
    return io.StringIO(Path(path).read_text("utf-8")).readlines(), enclosing_functions


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _find_dotted_names(function: ast.FunctionDef) -> frozenset[tuple[str, ...]]:
    names = set()
    for node in (node for statement in function.body for node in ast.walk(statement)):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            names.add((node.id, *attributes))
    return frozenset(names)
