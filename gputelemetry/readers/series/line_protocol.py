"""InfluxDB's line protocol, as Telegraf writes it. We only recognize it, to say how it becomes JSON rows."""

import re
from collections.abc import Iterator

import polars as pl

from gputelemetry.core.errors import NotTelemetryError
from gputelemetry.files.source import Source
from gputelemetry.readers.context import ReadContext

FORMAT = "InfluxDB line protocol"
_LINE = re.compile(r"[A-Za-z_][\w.-]*+(,[\w.-]++=(\\.|[^\\ ,])++)++ [\w.-]++=.* \d{10,19}\s*$")
_TO_JSON = (
    r'/^nvidia_smi,/!d; s/\r//; s/\w+="[^"]*",?//g; s/\\[ ,]/-/g; s/([0-9])[iu]([, ])/\1\2/g; s/ ([0-9]+)$/,time=\1/;'
    r' s/^\w+,//; s/[ ,]+/","/g; s/=/":"/g; s/.*/{"&"}/'
)


def sniff(source: Source) -> bool:
    return any(map(_LINE.match, source.head_lines(5)))


def read(source: Source, context: ReadContext) -> Iterator[pl.DataFrame]:
    cure = f"Turn Telegraf's nvidia_smi lines into JSON rows, and give those:\nsed -E '{_TO_JSON}' FILE > gpus.jsonl"
    raise NotTelemetryError(f"this is {FORMAT}, which we do not read.", cure, source.path)
