"""One simulated machine gives the same job table in every format, however the file was saved."""

import contextlib
import gzip
import random
import re

import polars as pl
import pyarrow as pa
import pytest
from every_format import DCGM, WRITERS, dcgmi, simulated_samples
from helpers import write
from polars.testing import assert_frame_equal

import gputelemetry as gt
from gputelemetry.files import source
from gputelemetry.readers.series import points


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine, samples = simulated_samples(nodes=3, hours=1.5, seed=3, trouble=8)
    return samples, write(tmp_path_factory.mktemp("machine") / "sacct.txt", machine.sacct())


@pytest.fixture(scope="module")
def few():
    samples = simulated_samples(nodes=1, hours=0.1, seed=1, faults=False)[1]
    return samples.tail(24).with_columns(node=pl.lit("né"))


@pytest.mark.parametrize("form", WRITERS)
def test_the_job_table_is_the_same(form, machine, tmp_path):
    (samples, records), (writer, columns) = machine, WRITERS[form]
    expected = gt.characterize(gt.ingest(samples.select("time", "node", "gpu", *columns), tmp_path / "a", jobs=records))
    store = gt.ingest(writer(samples, tmp_path / "files"), tmp_path / "b", jobs=records, tz="UTC")
    assert expected.height > 5
    assert store.summary.rows_kept == samples.height
    assert_frame_equal(gt.characterize(store), expected, rel_tol=1e-6)


def test_dcgmi_has_no_times_to_match_records_by_but_gives_the_same_job(few, tmp_path):
    job, expected = gt.classify(dcgmi(few, tmp_path), interval=10), gt.classify(few)
    unclocked = pl.exclude("job_id", "start", "end", "finding_details")
    assert_frame_equal(job.to_frame().select(unclocked), expected.to_frame().select(unclocked), rel_tol=1e-6)


@pytest.mark.parametrize("form", ["open_metrics", "victoria", "long_csv", "grafana"])
def test_readings_that_do_not_fit_in_memory_wait_on_disk(form, machine, tmp_path, monkeypatch):
    path = WRITERS[form][0](machine[0].head(600), tmp_path)
    whole = gt.read(path)
    monkeypatch.setattr(points, "POINTS_IN_MEMORY", 900)
    monkeypatch.setattr(source, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr("tempfile.tempdir", str(write(tmp_path / "scratch/kept").parent))
    assert_frame_equal(gt.read(path), whole)
    assert [path.name for path in (tmp_path / "scratch").iterdir()] == ["kept"]


def _lines(change):
    return lambda text: "".join(change(text.splitlines(keepends=True)))


def _below_header(change):
    def changed(lines):
        above = next(at for at, line in enumerate(lines) if not re.match(r'#|ID|"?value|timestamp|Time', line))
        return lines[:above] + change(lines[above:], lines[:above])

    return _lines(changed)


def _semicolons(text):
    header, rows = text.split("\n", 1)
    quoted_or_comma = re.compile(r'"(?:[^"]|"")*"|,')
    header = quoted_or_comma.sub(lambda found: ";" if found[0] == "," else found[0], header)
    return header + "\n" + re.sub(r"(\d)\.(\d)", r"\1,\2", rows.replace(",", ";"))


EVERY = {**{name: writer for name, (writer, _) in WRITERS.items()}, "dcgmi": dcgmi}
BY_LINE = EVERY.keys() - {"nersc", "api_json"}
WITH_HEADERS = {"ldms", "nvidia_smi", "smi_dmon", "dcgmi", "long_csv", "grafana"}
SAVED = {
    "bom": (lambda text: text.encode("utf-8-sig"), EVERY),
    "utf-16": (lambda text: text.encode("utf-16"), EVERY),
    "latin-1": (lambda text: text.replace("\\u00e9", "é").encode("latin-1"), EVERY),
    "crlf": (lambda text: text.replace("\n", "\r\n"), EVERY),
    "gzip": (lambda text: gzip.compress(text.encode()), EVERY),
    "zstd": (lambda text: pa.compress(text.encode(), "zstd", asbytes=True), EVERY),
    "empty rows": (lambda text: "\n" + text.replace("\n", "\n\n", 5), EVERY),
    "title": (lambda text: "GPU power of the run, 3 March\n" + text, EVERY),
    "unsorted": (_below_header(lambda rows, _: rows[::-1]), BY_LINE - {"dcgmi"}),
    "repeated header": (_below_header(lambda rows, header: rows[:4] + header + rows[4:]), WITH_HEADERS),
    "upper-case header": (_lines(lambda lines: [lines[0].upper(), *lines[1:]]), WITH_HEADERS - {"grafana"}),
    "tabs": (lambda text: re.sub(r", ?", "\t", text), {"ldms", "nvidia_smi", "long_csv"}),
    "tabs for blanks": (lambda text: re.sub(r" +", "\t", text), {"smi_dmon", "dcgmi", "open_metrics", "scrapes"}),
    "semicolons": (_semicolons, {"ldms", "nvidia_smi", "long_csv", "grafana"}),
    "last line cut": (lambda text: text + text.splitlines()[-2][:22], BY_LINE),
}


@pytest.mark.parametrize(("way", "form"), [(way, form) for way, (_, forms) in SAVED.items() for form in sorted(forms)])
def test_saved_files_read_like_the_clean_one(way, form, few, tmp_path):
    path = EVERY[form](few, tmp_path)
    path = path / "né.log" if path.is_dir() else path
    clean = gt.read(path)
    saved = SAVED[way][0](path.read_text())
    path.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert clean.height == few.height
    assert_frame_equal(gt.read(path), clean)


@pytest.mark.parametrize("form", EVERY)
def test_a_mangled_file_gives_our_error_or_no_impossible_value(form, few, tmp_path):
    path = EVERY[form](few.head(12), tmp_path)
    path = path / "né.log" if path.is_dir() else path
    clean, chance, results = path.read_bytes(), random.Random(form), 0
    for _ in range(25):
        content = bytearray(clean)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(content))
            content[at : at + chance.choice([0, 1, 1, 9])] = chance.choice(
                [b"", *(bytes([c]) for c in b'{}[]",\\\n\0 #-e9')]
            )
        path.write_bytes(content)
        with contextlib.suppress(gt.TelemetryError):
            samples = gt.read(path)
            assert (
                samples["gpu_util"].is_between(0, 1).all()
                if "gpu_util" in samples
                else set(samples.columns) & set(DCGM)
            )
            results += 1
    assert results
