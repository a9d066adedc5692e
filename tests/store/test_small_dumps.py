"""Small dumps are read as one block. The store, the counts and the next ingest must be as if each were read alone."""

import pytest
from helpers import LDMS_HEADER, all_samples, ldms_rows, write

import gputelemetry as gt
from gputelemetry.store.ingest import loader


def dumps(folder):
    rows = {name: ldms_rows(range(0, 50, 10), [f"{name}.example.org"]) for name in ("n1", "n2", "n3")}
    rows["n2"][3] = rows["n2"][3].replace(",90,", ",2147483632,")
    return [write(folder / name, LDMS_HEADER, *own) for name, own in rows.items()]


def test_small_dumps_give_what_they_give_alone_and_can_grow(tmp_path, monkeypatch):
    paths = dumps(tmp_path / "ldms")
    with monkeypatch.context() as patch:
        patch.setattr(loader, "read_joined", lambda paths, options: None)
        alone = gt.ingest(tmp_path / "ldms", tmp_path / "alone")
    with monkeypatch.context() as patch:
        patch.delattr(loader.Loader, "_load")
        joined = gt.ingest(tmp_path / "ldms", tmp_path / "joined")
    assert joined.summary == alone.summary
    assert joined.summary.examples["DCGM sentinel"].startswith(f"{paths[1]}:5,")
    assert all_samples(joined).equals(all_samples(alone))

    with paths[2].open("a") as file:
        file.write(ldms_rows([50], ["n3"])[0].replace(",90,", ",-5,") + "\n")
    summary = gt.ingest(tmp_path / "ldms", joined).summary
    assert (summary.files_unchanged, summary.rows_read) == (2, 1)
    assert summary.examples["impossible value"].startswith(f"{paths[2]}:12,")


@pytest.mark.parametrize(
    "content",
    [
        "",
        f"{LDMS_HEADER}\n",
        f"{LDMS_HEADER}\n{ldms_rows([0])[0]}",
        f"{LDMS_HEADER}\n{ldms_rows([0])[0][:30]}\n",
        f"{LDMS_HEADER}\n5.000100,100,n3,7,0,0,90,250.5\n",
        f"{LDMS_HEADER}\n\0\0\0{ldms_rows([0])[0]}\n",
        f"{LDMS_HEADER.replace('power_usage', 'gpu_temp')}\n{ldms_rows([0])[0]}\n",
    ],
)
def test_one_odd_dump_has_each_read_alone(tmp_path, content):
    paths = dumps(tmp_path)
    assert loader.read_joined(paths, loader.ReadOptions()) is not None
    paths[2].write_text(content)
    assert loader.read_joined(paths, loader.ReadOptions()) is None
