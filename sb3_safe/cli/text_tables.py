"""Formats the numbers and tables of ``report``."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def format_number(value: float) -> str:
    """Return four significant digits, with an exponent only for extreme values."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def format_table(rows: Sequence[Sequence[str]], text_columns: Collection[int] = (0,)) -> str:
    """Align the cells of ``rows``: to the left in ``text_columns``, and to the right in the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = (
            cell.ljust(widths[index]) if index in text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        )
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
