"""Write tables as Parquet, CSV or JSON."""

import json
from collections.abc import Callable
from pathlib import Path

import polars as pl

from gputelemetry.core.errors import TelemetryError
from gputelemetry.insight.job_table import FORMULA_START
from gputelemetry.insight.study import Study

_SUFFIXES = (".parquet", ".csv", ".json")
_ISO_8601 = "%Y-%m-%dT%H:%M:%S%.f%:z"


def check_destination(path: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> None:
    """Fail before the work is done, not after."""
    if path.suffix.lower() not in suffixes:
        raise TelemetryError("the name does not say which format to write.", f"End it in {', '.join(suffixes)}.", path)
    if not path.parent.is_dir():
        raise TelemetryError("its folder does not exist.", "Make the folder first.", path)


def write_table(table: pl.DataFrame, path: Path) -> None:
    if path.suffix.lower() == ".parquet":
        replace_file(path, table.write_parquet)
    else:
        write_text(as_csv(table) if path.suffix.lower() == ".csv" else as_json(table), path)


def write_text(text: str, path: Path) -> None:
    replace_file(path, lambda draft: draft.write_text(text, encoding="utf-8"))


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Write under another name first, so that a failure leaves any earlier file whole."""
    draft = path.with_name(f".{path.name}.part")
    try:
        write(draft)
        draft.replace(path)
    except (OSError, pl.exceptions.PolarsError) as error:
        draft.unlink(missing_ok=True)
        raise TelemetryError(f"cannot be written: {error}.", "Check the space and permissions.", path) from error


def as_json(table: pl.DataFrame) -> str:
    """A list of rows."""
    return _times_as_text(table).write_json() + "\n"


def row_as_json(row: pl.DataFrame) -> str:
    return json.dumps(json.loads(as_json(row))[0], indent=2)


def study_as_json(study: Study) -> str:
    rows = {name: json.loads(as_json(table)) for name, table in study.tables.items()}
    return json.dumps({"headlines": study.headlines, **rows, "omitted": study.omitted}, indent=1) + "\n"


def as_csv(table: pl.DataFrame) -> str:
    """Lists become JSON text. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    table = _times_as_text(table).with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
    return table.with_columns(
        _csv_cells(column) for column in table if column.dtype.is_nested() or column.dtype == pl.String
    ).write_csv()


def _csv_cells(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return column.str.replace(f"^{FORMULA_START}", "'$1")
    encoded = column.to_frame("v").to_struct(column.name).struct.json_encode()
    return encoded.str.strip_prefix('{"v":').str.strip_suffix("}").set(column.is_null(), None)


def _times_as_text(table: pl.DataFrame) -> pl.DataFrame:
    """Bytes too, which become hexadecimal."""
    return table.with_columns(pl.col(pl.Binary).bin.encode("hex")).with_columns(
        column.dt.to_string(_ISO_8601 if getattr(column.dtype, "time_zone", None) else "iso:strict")
        for column in table
        if column.dtype in (pl.Datetime, pl.Duration)
    )
