"""NERSC's side files come with the samples, so they are used without being asked for."""

from collections.abc import Iterable
from pathlib import Path

from gputelemetry.jobs.formats.nersc import is_side_file, side_file_of
from gputelemetry.readers.inputs import Input


def apart_from_side_files(inputs: Iterable[Input]) -> tuple[Iterable[Input], list[Path]]:
    """The inputs that are not side files; and the side files that are among them, or lie beside them."""
    if not isinstance(inputs, list):  # a stream of frames
        return inputs, []
    among = dict.fromkeys(item.path for item in inputs if item.path and is_side_file(item.path))
    samples = [item for item in inputs if item.path not in among]
    return samples, list(among | dict.fromkeys(side_files_beside(samples)))


def side_files_beside(samples: Iterable[Input]) -> list[Path]:
    return [side for item in samples if item.path and (side := side_file_of(item.path))]
