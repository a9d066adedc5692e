"""Split `sacct -P` output into fields, although nothing in it is escaped."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

import polars as pl

from gputelemetry.errors import TelemetryError, place, quoted
from gputelemetry.readers.source import Source, decode
from gputelemetry.tally import Tally

EXPORT_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S FROM -E TO -o JobID,JobIDRaw,Cluster,User,Account,Partition,"
    "QOS,State,Start,End,ElapsedRaw,NodeList,AllocTRES,Constraints,JobName"
)
_CURE = f"Export the records with: {EXPORT_COMMAND}"
_NEEDED = {"JobID": "jobid jobidraw", "Start": "start", "End": "end elapsed elapsedraw"} | {
    "NodeList": "nodelist",
    "AllocTRES": "alloctres reqtres",
}
_FREE_TEXT = ("jobname", "constraints", "comment", "submitline", "workdir", "admincomment", "extra")
_TIME = r"Unknown|None|\d[\d\-/.:T ,+Z]{7,}"
_SHAPES = {
    "jobid": re.compile(r"\d[\w.+\[\]%,:-]*"),
    "jobidraw": re.compile(r"\d[\w.+-]*"),
    "state": re.compile(r"[A-Z_]+\+?( by \w+)?"),
    "start": re.compile(_TIME),
    "end": re.compile(_TIME),
    "elapsedraw": re.compile(r"\d*"),
    "nnodes": re.compile(r"[\d.]*[KM]?"),
    "nodelist": re.compile(r"[\w.,\[\]-]*|None assigned"),
    "alloctres": re.compile(r"(\S+=\S+)?"),
}
_LOOKS_LIKE_A_FEATURE = re.compile(r"\(?(hbm\d+g|[a-z]{1,3}\d{1,4}[a-z]?)([&*_)\]]\S*)?")
_MOST_LINES_IN_A_RECORD = 100


def read_fields(source: Source, tally: Tally) -> pl.DataFrame:
    """A column of text for each field, named in lower case, and the `line` that each record starts on."""
    source.require_text()
    header_line, header, separator = _find_header(source)
    names = [_plain(name) for name in _split(header, separator)]
    _require_fields(names, source, header_line)

    rows: dict[int, list[str]] = {}
    crowded: dict[int, list[str]] = {}

    def set_aside(reason: str, line: int) -> None:
        tally.set_aside(tally.records_set_aside, reason, 1, place(source.path, line))

    for line, fields, unfinished in _records(source, header_line, separator, len(names)):
        if _plain(fields[0]) == names[0] or _is_header(fields):
            if [_plain(field) for field in fields] != names and _is_header(fields):
                cause = "a second header has other fields than the first."
                raise TelemetryError(cause, "Put each export in a file of its own.", source.path, line)
        elif len(fields) < len(names):
            set_aside("last line cut short" if unfinished else "too few fields", line)
        elif len(fields) == len(names):
            rows[line] = fields
        else:
            crowded[line] = fields

    constraints = {row[names.index("constraints")] for row in rows.values()} if "constraints" in names else set()
    features = {feature for text in constraints for feature in re.findall(r"\w+", text)}
    for line, fields in crowded.items():
        if repaired := _rejoin(fields, names, separator, features):
            rows[line] = repaired
        else:
            set_aside("too many fields, and no way to tell which belong together", line)

    lines = sorted(rows)
    columns = {name: [rows[line][at] for line in lines] for at, name in enumerate(names) if name}
    text = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    return text.with_columns(pl.all().str.strip_chars(), line=pl.Series(lines, dtype=pl.Int64))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _is_header(fields: list[str]) -> bool:
    return not fields[0][:1].isdigit() and {"start", "nodelist"} <= {_plain(field) for field in fields}


def _split(line: str, separator: str) -> list[str]:
    # sacct never quotes, so a quote beside a pipe is part of a name. A spreadsheet quotes, and uses no pipes.
    if separator in ",;\t" and '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator))
        except csv.Error:
            pass
    if line.startswith('"') and line.endswith('"') and f'"{separator}"' in line:
        return [field.replace('""', '"') for field in line[1:-1].split(f'"{separator}"')]
    return line.split(separator)


def _find_header(source: Source) -> tuple[int, str, str]:
    head = source.head_lines(50)
    for number, line in enumerate(head, 1):
        separators = re.findall(r"[|,;\t^~@!]+#?", line)
        separator = max(separators, key=separators.count, default="|")
        if {"jobid", "jobidraw"} & {_plain(name) for name in _split(line, separator)}:
            return number, line, separator
    if any(re.match(r"-{3,} -{3,}", line) for line in head):
        raise TelemetryError("this is sacct's fixed-width output, which cuts node lists.", _CURE, source.path)
    cause = f"no sacct header with a JobID was found; the file starts {quoted(head[0])}."
    raise TelemetryError(cause, _CURE, source.path, 1)


def _require_fields(names: list[str], source: Source, line: int) -> None:
    if missing := [field for field, spellings in _NEEDED.items() if not set(spellings.split()) & set(names)]:
        raise TelemetryError(f"the job records have no {' or '.join(missing)}.", _CURE, source.path, line)


def _records(source: Source, header_line: int, separator: str, width: int) -> Iterator[tuple[int, list[str], bool]]:
    """Each record's line and fields. A comment or a command can hold line breaks, and so span lines."""
    lines = (
        (number, _split(text.rstrip("\r").lstrip("\ufeff"), separator), block.unfinished)
        for block in source.blocks()
        for number, text in enumerate(decode(block.data).split("\n")[:-1], block.first_line)
        if number > header_line and text.strip(separator + " \r\t")
    )
    ahead: list[tuple[int, list[str], bool]] = []
    while record := (ahead.pop(0) if ahead else next(lines, None)):
        number, fields, unfinished = record
        if len(fields) < width:
            ahead += islice(lines, _MOST_LINES_IN_A_RECORD - len(ahead))
            joined = fields
            for used, (_, more, _) in enumerate(ahead, 1):
                if len(more) >= width or len(joined) + len(more) - 1 > width:
                    break
                joined = [*joined[:-1], f"{joined[-1]}\n{more[0]}", *more[1:]]
                if len(joined) == width:
                    fields, ahead = joined, ahead[used:]
                    break
        yield number, fields, unfinished


def _rejoin(fields: list[str], names: list[str], separator: str, features: set[str]) -> list[str] | None:
    """Give the surplus fields back to the free text that they came from, so that all else has its shape."""
    surplus = len(fields) - len(names)
    free = [names.index(name) for name in _FREE_TEXT if name in names]
    if surplus > 200:
        return None
    shares = [{at: surplus} for at in free]
    if "constraints" in names:
        # Alternatives such as a100|v100 come first, where they are plausible: the name can hold anything.
        at = names.index("constraints")
        split = [{at: own, other: surplus - own} for other in free if other != at for own in range(surplus, 0, -1)]
        plausible = [share for share in split if _is_constraint(_joined(fields, share, separator)[at], features)]
        shares = [*plausible, *shares, *split]
    for share in chain(shares, [{len(names) - 1: surplus}] if not "".join(fields[len(names) :]) else []):
        row = _joined(fields, share, separator)
        if all(_SHAPES[name].fullmatch(cell.strip()) for name, cell in zip(names, row, strict=True) if name in _SHAPES):
            return row
    return None


def _joined(fields: list[str], share: dict[int, int], separator: str) -> list[str]:
    row = list(fields)
    for at in sorted(share):
        row[at : at + share[at] + 1] = [separator.join(row[at : at + share[at] + 1])]
    return row


def _is_constraint(text: str, features: set[str]) -> bool:
    first, *alternatives = text.split("|")
    return bool(first) and all(part in features or _LOOKS_LIKE_A_FEATURE.fullmatch(part) for part in alternatives)
