"""Reads numeric columns from a CSV log, which may be unfinished, concatenated, or saved by a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

_DELIMITERS = ",;\t|"
# A count has no thousands separator, which 1.024 may be.
_COUNT = r"\d+(?:[.,]0{1,2}|[.,]0{4,})?"
_TRUNCATED_NUMBER = re.compile(r"[+-]?(\.|[\d.]+e[+-]?|na?|in?)|[+-]")
# SB3 quotes strings, but not the text of a tensor, list or array, which may contain commas and line breaks.
# Group 1 is what must stay: a quoted string, or a spreadsheet's negative number, which is then rejected.
_QUOTED_OR_BRACKETED = re.compile(r'("[^"]*"|(?<!\w)\([\d.e+-]+\))|\([^()"]*\)|\[[^\[\]"]*\]|\{[^{}"]*\}')


class Table(NamedTuple):
    """The rows under one header.

    :ivar values: NaN stands for an empty cell too
    :ivar is_non_finite: Where a cell says NaN or inf
    """

    values: pd.DataFrame
    is_non_finite: pd.DataFrame


def read_text(path: Path) -> str:
    """Return the content of a log file. Only its ASCII characters matter."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def split_tables(text: str, column_name: str) -> list[str]:
    """Split a text before each header line, and drop what precedes the first.

    :param text: The content of a file
    :param column_name: A column that every header has
    """
    header = rf'^(?=.*{column_name})(?=(?:.*[{_DELIMITERS}])? *"?{column_name}"? *(?:[{_DELIMITERS}]|$))'
    return re.split(header, text.lower(), flags=re.MULTILINE)[1:]


def parse_table(path: Path, text: str, column_names: Collection[str], count_column: str) -> Table:
    """Parse one result of :func:`split_tables`.

    :param path: The file, for error messages
    :param text: A header and its rows
    :param column_names: The columns to read, if present. One that holds no number at all is omitted.
    :param count_column: A column of integers. Rows in which it is empty are omitted.
    :raises ValueError: If the table is irregular, or a value is ambiguous
    """
    while any(bracket in text for bracket in "([{"):
        shorter_text = _QUOTED_OR_BRACKETED.sub(lambda match: match[1] or "x", text)
        if len(shorter_text) == len(text):
            break
        text = shorter_text
    header_line = text[: text.find("\n")] if "\n" in text else text
    delimiter = max(_DELIMITERS, key=header_line.count)
    header = [name.strip() for name in next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True))]
    positions = {name: position for position, name in enumerate(header) if name in column_names}
    for name in positions:
        if header.count(name) > 1:
            raise ValueError(f"{path} has the column {name} twice.")
    text = _drop_unfinished_row(text, delimiter, header, count_column)
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            header=0,
            names=range(len(header)),
            dtype={positions[count_column]: str},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a regular table: {str(error).strip()}") from None
    if not isinstance(cells.index, pd.RangeIndex):
        raise ValueError(f"{path} is not a regular table: its first row has more cells than its header.")
    cells = cells[list(positions.values())].set_axis(list(positions), axis=1)
    cells = cells[cells[count_column].fillna("").str.strip() != ""]
    return _convert_cells(path, cells, count_column, has_decimal_point=re.search(r"\d\.\d", text) is not None)


def _drop_unfinished_row(text: str, delimiter: str, header: list[str], count_column: str) -> str:
    """Remove the last row if it is still being written. Only such a row, or a spreadsheet's, lacks its line break."""
    complete_text, _, last_line = text.rpartition("\n")
    if not last_line or not complete_text:
        return text
    last_cell = last_line.rpartition(delimiter)[2]
    is_unfinished = last_line.count(delimiter) < len(header) - 1 or bool(_TRUNCATED_NUMBER.fullmatch(last_cell))
    if header[-1] == count_column and "\n" in complete_text:
        is_unfinished = is_unfinished or len(last_cell) < len(complete_text.rpartition(delimiter)[2])
    return complete_text if is_unfinished else text


def _convert_cells(path: Path, cells: pd.DataFrame, count_column: str, has_decimal_point: bool) -> Table:
    """Convert to floats the columns that pandas has left as text."""
    texts = {
        name: column.dropna().astype(str).str.strip()
        for name, column in cells.items()
        if column.dtype.kind not in "iuf"
    }
    # 1,234 alone may have a thousands separator.
    has_decimal_comma = not has_decimal_point and any(
        column.str.fullmatch(r"[+-]?(?:\d+,(?:\d{1,2}|\d{4,})|0,\d+|\d{4,},\d+)(?:e[+-]?\d+)?").any()
        for column in texts.values()
    )
    values = cells.drop(columns=list(texts)).astype(float)
    for name, column in texts.items():
        column = column.replace({"true": "1", "false": "0", "True": "1", "False": "0"})
        numbers = pd.to_numeric(column.str.replace(",", ".") if has_decimal_comma else column, errors="coerce")
        is_valid = numbers.notna() | column.isin(["nan", "-nan"])
        if name == count_column:
            is_valid &= column.str.fullmatch(_COUNT)
        elif not is_valid.any() and not column.str.contains(r"\d").any():
            continue
        if not is_valid.all():
            row_index = is_valid.idxmin()
            raise ValueError(
                f"{path}, data row {row_index + 1}: {name} is {column[row_index]!r}, which is not a plain number. Use "
                "the original file, or save it with no number formats or thousands separators."
            )
        values[name] = numbers.astype(float)
    return Table(values, cells[values.columns].notna() & ~np.isfinite(values))
