"""Text that a spreadsheet would run as a formula. In the CSV that we write, an apostrophe goes before it."""

from typing import TypeVar

import polars as pl

Text = TypeVar("Text", pl.Series, pl.Expr)

_FORMULA_START = r"(\s*[=+\-@]|[\t\r])"


def guarded(text: Text) -> Text:
    return text.str.replace(f"^{_FORMULA_START}", "'$1")


def unguarded(text: Text) -> Text:
    return text.str.replace(f"^'{_FORMULA_START}", "$1")
