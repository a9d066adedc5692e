"""However a file was compressed and encoded, it gives the same text."""

import json
import os
import threading

import pytest
from xopen import xopen

import gputelemetry as gt
from gputelemetry.core import limits
from gputelemetry.files import source
from gputelemetry.files.source import Source

CODECS = ["gz", "bz2", "xz", "zst"]
TEXT = "time,node,power_w\n" + "".join(f"{n},nöde,{n * 7919 % 400}\n" for n in range(20))
ASCII_LINES = "0,n1,100\n" * 40_000  # longer than the head


def text_in(path):
    with Source(path) as opened:
        return "".join(f"{line}\n" for _, line in opened.lines())


def written(path, content):
    path.write_bytes(content)
    return path


def compressed(text, codec, folder):
    with xopen(folder / f"whole.{codec}", "wb", threads=0) as file:
        file.write(text.encode())
    return (folder / f"whole.{codec}").read_bytes()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-32"])
def test_every_encoding_and_line_end(encoding, line_end, tmp_path):
    assert text_in(written(tmp_path / "file", TEXT.replace("\n", line_end).encode(encoding))) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_wide_encoding_needs_its_byte_order_mark(encoding, tmp_path):
    assert text_in(written(tmp_path / "marked", f"\ufeff{TEXT}".encode(encoding))) == TEXT
    with pytest.raises(gt.TelemetryError, match="without a byte-order mark"):
        gt.read(written(tmp_path / "bare", TEXT.encode(encoding)))


@pytest.mark.parametrize(("encoding", "name"), [("utf-8", "Zürich"), ("latin-1", "Z\ufffdrich")])
@pytest.mark.parametrize("end", ["\n", ""])
def test_an_accent_after_the_head_is_read_as_utf_8(encoding, name, end, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 50_000)
    path = written(tmp_path / "file", f"{ASCII_LINES}1,Zürich{end}".encode(encoding))
    assert text_in(path) == f"{ASCII_LINES}1,{name}\n"


def test_latin_1_after_the_head_leaves_the_numbers_right(tmp_path):
    rows = "".join(f"{n},n1,0,100\n" for n in range(30_000))
    path = written(tmp_path / "file", f"time,node,gpu,power_w\n{rows}30000,nöde,0,250\n".encode("latin-1"))
    samples = gt.read(path)
    assert (samples.height, samples["power_w"].sum()) == (30_001, 3_000_250)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_the_head_may_end_inside_a_character(encoding, shift, tmp_path):
    text = "x" * (shift + 1) + "\n" + f"{'🔥' * 50}\n" * 2000
    assert text_in(written(tmp_path / "file", text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["栗钢份堵栗钢份堵栗", "赵丽", "обучение", "🔥🔥🔥", "±°²³µ×÷" * 9])
def test_names_in_any_script(encoding, name, tmp_path):
    text = "JobID|State|JobName\n" + f"40000001|COMPLETED|{name}\n" * 3
    assert text_in(written(tmp_path / "file", text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_name_of_odd_symbols_does_not_rule_out_the_encoding(encoding, tmp_path):
    text = "JobID|State|JobName\n" + "40000001|COMPLETED|¤¦§¨©«¬®¯¶\n" * 20
    assert text_in(written(tmp_path / "file", text.encode(encoding))) == text


def test_a_file_whose_head_mixes_encodings_is_latin_1(tmp_path):
    content = TEXT.encode() + TEXT.encode("latin-1")
    assert text_in(written(tmp_path / "file", content)) == content.decode("latin-1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_cut_inside_a_character_spoils_only_its_line(encoding, tmp_path):
    assert text_in(written(tmp_path / "file", f"{TEXT}9,ö".encode(encoding)[:-1])).startswith(TEXT)


@pytest.mark.parametrize("codec", CODECS)
def test_the_codec_is_told_by_content_and_never_by_name(codec, tmp_path):
    assert text_in(written(tmp_path / "packed.csv", compressed(TEXT, codec, tmp_path))) == TEXT
    assert text_in(written(tmp_path / f"plain.{codec}", TEXT.encode())) == TEXT


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_stream_loses_at_most_a_few_bytes_before_the_cut(codec, tmp_path):
    content = compressed(TEXT, codec, tmp_path)
    with Source(written(tmp_path / "cut", content + content[:12])) as opened:
        assert opened.cut_short
        assert TEXT.encode().startswith(opened.head)
        assert len(opened.head) > len(TEXT.encode()) - 25


def test_a_small_cut_gzip_file_keeps_its_first_lines(tmp_path):
    kept = text_in(written(tmp_path / "cut", compressed(TEXT, "gz", tmp_path)[:-20]))
    assert kept.splitlines()[:12] == TEXT.splitlines()[:12]


@pytest.mark.parametrize("codec", CODECS)
def test_a_pipe_may_be_compressed(codec, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[compressed(TEXT, codec, tmp_path)])
    writer.start()
    assert text_in(pipe) == TEXT
    writer.join()


@pytest.mark.parametrize("shape", ['[{"time": 0, "gpu": 0, "power_w": %s}]', '{"resultType": 1, "result": %s}'])
def test_json_of_any_depth_gives_a_result_or_our_error(shape, tmp_path):
    causes = set()
    for depth in (*range(900, 1000), 100_000):
        try:
            gt.read(written(tmp_path / "deep", (shape % ("[" * depth + "]" * depth)).encode()))
        except gt.TelemetryError as error:
            causes.add(error.cause)
    assert "this JSON is nested too deep." in causes


def test_a_format_may_have_its_own_cure_for_a_long_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 200)
    series = {"metric": {"__name__": "DCGM_FI_DEV_POWER_USAGE"}, "values": [1] * 99, "timestamps": [1] * 99}
    with pytest.raises(gt.TelemetryError, match="max_rows_per_line"):
        gt.read(written(tmp_path / "export", json.dumps(series).encode() + b"\n"))
