"""Hyperparameters from the command line."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterable
from typing import Any

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class _ConstantTransformer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        name = node.id.lower()
        return ast.Constant(_JSON_CONSTANTS[name]) if name in _JSON_CONSTANTS else node


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Turn ``["key=value", ...]`` into a dict, without evaluating any code.

    Each item is split at its first ``=``. A value is read as a Python literal, in which ``true``, ``false``
    and ``null`` are accepted in any case. Anything else stays a string. A repeated key keeps its last value.

    :param overrides: Strings of the form ``key=value``, such as ``sys.argv[1:]``
    """
    if isinstance(overrides, str):
        raise TypeError(f"Pass a list of overrides, not one string: [{overrides!r}].")
    parsed = {}
    for item in overrides:
        if not isinstance(item, str):
            raise TypeError(f"Each override must be a key=value string, not {item!r}.")
        key, equals, text = item.partition("=")
        if not equals:
            raise ValueError(f"The override {item!r} has no '='. Write it as key=value, with no spaces around '='.")
        if not key.strip():
            raise ValueError(f"The override {item!r} has an empty key. Write it as key=value.")
        parsed[key.strip()] = _parse_value(text)
    return parsed


def _parse_value(text: str) -> Any:
    source = text.strip()
    try:
        # The parser warns of text such as "1if" or a backslash in quotes.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source, mode="eval")
        # Python would read "1#2" as 1 and a comment.
        if "#" in source and not source.endswith(ast.get_source_segment(source, tree.body) or ""):
            return text
        value = ast.literal_eval(_ConstantTransformer().visit(tree))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return text if value is Ellipsis else value
