"""The output of `nvidia-smi dmon`, in its padded layout and as `--format csv`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from gputelemetry.files.delimited import split_line
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext
from gputelemetry.readers.headers import map_key
from gputelemetry.readers.tables.delimited import DelimitedRows, Layout
from gputelemetry.readers.tables.stamps import unstamped, unstamped_blocks
from gputelemetry.readers.tables.table import Table

FORMAT = "nvidia-smi dmon"

# `sm` and `mem` are the driver's plain utilizations. The SM activity is GPM's `smutil`.
_NAMES = {
    "pwr": "power_w",
    "sm": "gpu_util [%]",
    "mem": "mem_util [%]",
    "enc": "encoder_util [%]",
    "dec": "decoder_util [%]",
    "pclk": "sm_clock_mhz",
    "fb": "hbm_used_mib",
    "rxpci": "pcie_rx [MB/s]",
    "txpci": "pcie_tx [MB/s]",
    "gract": "gr_active [%]",
    "smutil": "sm_active [%]",
    "smocc": "sm_occupancy [%]",
    "mmaact": "tensor_active [%]",
    "dram": "dram_active [%]",
    **{pipe: f"{pipe}_active [%]" for pipe in ("fp64", "fp32", "fp16")},
    "intutil": "int_active [%]",
    "pcitx": "pcie_tx [MiB/s]",
    "pcirx": "pcie_rx [MiB/s]",
    "nvltx": "nvlink_tx [MiB/s]",
    "nvlrx": "nvlink_rx [MiB/s]",
}
_GPM_RATHER_THAN = {"rxpci": "pcirx", "txpci": "pcitx"}  # a mean over the interval, not a glimpse of 20 ms
_HEADER = re.compile(r'(?i)\W*#\W*(date\W+)?(time\W+)?gpu[\s,;"]+[a-z]')
_UNITS_LINE = re.compile(rb'(?im)^[ \t"]*#[ \t"]*(?:idx|yyyymmdd|hh:mm:ss)\b.*$')


def sniff(source: Source) -> bool:
    return any(_is_header(line) for line in unstamped(source.head_lines(50)))


def has_own_names(names: Sequence[str]) -> bool:
    """Tell whether a header has dmon's names, some of which mean other things elsewhere."""
    keys = set(map(map_key, names))
    return "gpu" in keys and bool(keys & {"sm", "pwr", "gtemp", "fb", "pclk", "rxpci", "mmaact", "smutil"})


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    head = unstamped(source.head_lines(50))
    number = next(number for number, line in enumerate(head, 1) if _is_header(line))
    first = _layout(head[number - 1], context)
    rows = DelimitedRows(first, lambda line: _layout(line, context) if _is_header(line) else None, context)
    is_padded = head[min(number + 1, len(head) - 1)].rstrip("\r").endswith(" ")
    # dmon repeats its header, so a log that was truncated has rows above the first.
    above = split_line(head[number - 2].strip(), first.separator) if number > 1 else []
    starts_with_rows = len(above) == len(_names(first.header)) and above[0][:1].isdigit()
    # With -o T, the rows start with times of their own, which are no stamps unless the header has one too.
    has_own_times = "time" in map(map_key, _names(first.header)) and first.header in source.head_lines(50)
    for block in source.blocks() if has_own_times else unstamped_blocks(source, context):
        # Where dmon pads its last cell, a value with no blank after it was cut.
        is_suspect = block.unfinished and is_padded and not block.data.endswith(b" \n")
        without_units = replace(block, data=_UNITS_LINE.sub(b"", block.data))
        yield from rows.samples(without_units.after(0 if starts_with_rows else number), distrust_last_cell=is_suspect)


def table(names: Sequence[str], context: ReadContext) -> Table:
    context.format = FORMAT
    keys = [map_key(name) for name in names]
    kept = context.options.mapped.keys() | {key for key, better in _GPM_RATHER_THAN.items() if better in keys}
    renamed = [name if key in kept else _NAMES.get(key, name) for name, key in zip(names, keys, strict=True)]
    return Table([f"{name} (20 ms)" if name in _GPM_RATHER_THAN else name for name in renamed], context)


def _layout(header: str, context: ReadContext) -> Layout:
    return Layout(header, _separator(header), table(_names(header), context))


def _separator(header: str) -> str:
    return next((mark for mark in ",;" if mark in header), " ")


def _names(header: str) -> list[str]:
    return [name.lstrip("# ") for name in split_line(header.strip(), _separator(header))]


def _is_header(line: str) -> bool:
    return bool(_HEADER.match(line)) and has_own_names(_names(line))
