"""A trace's own `phase` column is kept as a label."""

import gputelemetry as gt

PHASES = ["init", "train", "train", None, "2"]


def write_trace(path):
    rows = [f"{1_772_323_200 + 10 * at},n1,0,7,{phase or ''},{100 + at}" for at, phase in enumerate(PHASES)]
    path.write_text("\n".join(["timestamp,node,gpu,job_id,Phase,power_w", *rows, ""]))
    return path


def test_phase_is_read_as_text(tmp_path):
    assert gt.read(write_trace(tmp_path / "trace.csv"))["phase"].to_list() == PHASES


def test_phase_survives_a_store(tmp_path):
    gt.ingest(write_trace(tmp_path / "trace.csv"), tmp_path / "store")
    assert gt.Store(tmp_path / "store").trace(7)["phase"].to_list() == PHASES
