"""The step recorder, its log, and energy per epoch."""

import copy
import pickle
import subprocess
import sys
import types
import warnings

import polars as pl
import pytest
from helpers import PROJECT, REAL, T0, at, gpu, needs_real, together, write

import gputelemetry as gt
from gputelemetry import training
from gputelemetry.training import recorder, step_log

FORMAT_1 = PROJECT / "tests/step_logs/format-1.csv"


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test says so."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(recorder, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(recorder, "time", lambda: T0 + clock.now)
    return clock


class SlowLoader:
    num_workers, dataset = 3, "cats"

    def __init__(self, clock):
        self.clock = clock

    def __len__(self):
        return 4

    def __iter__(self):
        self.clock.now += 10  # starting the workers
        for batch in range(4):
            self.clock.now += 1
            yield batch


def spans(*pairs):
    return [
        {"epoch": n, "start_s": T0 + start, "wait_s": 0, "compute_s": end - start}
        for n, (start, end) in enumerate(pairs)
    ]


def test_waits_and_compute_times_reach_the_frame_and_the_log(clock, tmp_path):
    loader = training.record(SlowLoader(clock), tmp_path / "steps.csv")
    for _ in range(2):
        for _ in loader:
            clock.now += 2
        clock.now += 100  # validation belongs to no epoch
    steps = loader.to_frame()
    assert steps["wait_s"].to_list() == [11, 1, 1, 1] * 2
    assert steps.select("compute_s", "workers", "sms").unique().rows() == [(2, 3, None)]
    assert pl.read_csv(tmp_path / "steps.csv").cast(step_log.STEPS).equals(steps)
    table = training.epochs(loader)
    assert table.select("start", "time_s", "stall_share", "energy_j").rows() == [
        (at(0), 22, 14 / 22, None),
        (at(122), 22, 14 / 22, None),
    ]
    assert (len(loader), loader.dataset) == (4, "cats")


def test_waiting_for_the_gpu_counts_as_compute(clock):
    def finish():
        clock.now += 5

    loader = training.record("ab", synchronize=finish)
    assert list(loader) == ["a", "b"]
    assert loader.to_frame().select("wait_s", "compute_s").rows() == [(0, 5)] * 2


def test_cuda_is_synchronized_only_once_the_program_has_started_it(monkeypatch):
    calls = []
    cuda = types.SimpleNamespace(
        is_initialized=lambda: bool(calls),
        synchronize=lambda: calls.append("synchronize"),
        current_device=lambda: 0,
        get_device_properties=lambda _: types.SimpleNamespace(multi_processor_count=108),
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    for batch in (loader := training.record(range(2))):
        calls += ["start"] * batch
    assert calls == ["start", "synchronize"]
    assert loader.to_frame()["sms"].to_list() == [None, 108]


def test_a_break_or_an_error_loses_no_step(tmp_path):
    log = tmp_path / "steps.csv"
    for batch in training.record(range(9), log):
        if batch == 2:
            break
    with pytest.raises(ZeroDivisionError):
        for batch in training.record([1, 0, 1], log):
            1 / batch
    assert training.epochs(log).select("epoch", "steps").rows() == [(0, 3), (1, 2)]


def test_a_log_cut_by_a_crash_is_continued_and_the_cut_is_counted(tmp_path):
    log = tmp_path / "steps.csv"
    log.write_text(FORMAT_1.read_text() + "1,1,1767225630.000000,0.500000,9")
    list(training.record(range(2), log))
    with pytest.warns(gt.TelemetryWarning, match=r"1 line set aside.*steps.csv:5"):
        assert training.epochs(log)["steps"].to_list() == [2, 1, 2]


def test_another_file_is_never_written_to(tmp_path):
    notes = write(tmp_path / "notes.csv", "a,b", "1,2")
    with pytest.raises(gt.TelemetryError, match="not a step log"):
        training.record([], notes)
    assert notes.read_text() == "a,b\n1,2\n"


def test_a_failed_write_stops_nothing_and_is_made_up_for(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    loader = training.record(range(3), folder / "steps.csv")
    folder.rename(tmp_path / "away")
    with pytest.warns(gt.TelemetryWarning, match="cannot be written"):
        assert list(loader) == [0, 1, 2]
    (tmp_path / "away").rename(folder)
    list(loader)
    assert training.epochs(folder / "steps.csv")["steps"].to_list() == [3, 3]


def test_two_ranks_in_one_log_are_refused(tmp_path):
    for rank in [training.record(range(2), tmp_path / "steps.csv") for _ in range(2)]:
        list(rank)
    with pytest.raises(gt.TelemetryError, match=r"steps.csv:4: .*twice"):
        training.epochs(tmp_path / "steps.csv")


def test_the_first_format_of_the_log_stays_readable():
    table = training.epochs(FORMAT_1, gpu(power_w=100.0, count=31, step=1))
    assert table.rows() == [
        (0, at(0), 2, 10, 4, 6, 0.4, 1000, 100, 1),
        (1, at(20), 1, 10, 0.5, 9.5, 0.05, 1000, 100, 1),
    ]


def test_energy_is_split_between_samples_and_summed_over_gpus():
    trace = together(gpu(0, energy_j=[0, 1000, 3000, 6000, 7000]), gpu(1, power_w=[50.0] * 5))
    table = training.epochs(spans((5, 25), (25, 40)), trace)
    assert table["energy_j"].to_list() == pytest.approx([4000 + 1000, 2500 + 750])


@pytest.mark.parametrize(
    "counters",
    [
        {"energy_j": [0, 900, 5, 800, 1e9, 1e9 + 700], "power_w": [80, 90, 100, None, 70, 75.0]},
        {"power_w": [80, None, 100, 90, 70, 75.0]},
    ],
)
def test_energy_follows_the_rules_of_the_job_table(counters):
    trace = gpu(gpu_util=0.5, **counters)
    row = training.epochs(spans((0, 50)), trace).row(0, named=True)
    assert row["energy_j"] * row["coverage"] == pytest.approx(gt.classify(trace).energy_j)


@needs_real
def test_epochs_add_up_to_the_energy_of_a_real_trace():
    samples = gt.read(REAL / "h100/h100x8_grad_accum.csv.gz")
    first, last = (moment.timestamp() - T0 for moment in (samples["time"].min(), samples["time"].max()))
    table = training.epochs(spans((first, first + 100), (first + 100, last)), samples)
    assert table["energy_j"].sum() == pytest.approx(gt.classify(samples).energy_j, rel=1e-3)


def test_an_epoch_that_the_trace_misses_has_no_energy():
    trace = together(gpu(power_w=100.0, count=10), gpu(power_w=100.0, count=10, start=300))
    with pytest.warns(gt.TelemetryWarning) as caught:
        table = training.epochs(spans((0, 100), (100, 350)), trace)
    assert table.select("energy_j", "coverage").rows() == [(pytest.approx(10_000), 0.9), (None, 0.2)]
    assert [str(note.message)[:16] for note in caught] == ["the trace covers", "the trace misses"]


def test_a_frozen_counter_is_not_free_energy():
    assert training.epochs(spans((0, 400)), gpu(energy_j=5000.0, count=41))["energy_j"][0] is None


def test_a_trace_in_another_zone_is_explained(tmp_path):
    trace = write(tmp_path / "t.csv", "time,power_w", *(f"2026-01-01 01:00:{s:02},100" for s in range(31)))
    with pytest.raises(gt.TelemetryError, match=r"(?s)01:00:00.*--tz"):
        training.epochs(FORMAT_1, trace)
    with warnings.catch_warnings(action="error"):
        assert training.epochs(FORMAT_1, trace, tz="Europe/Oslo")["energy_j"].to_list() == [1000, 1000]


def test_a_trace_without_times_is_lined_up_by_an_offset(tmp_path):
    trace = write(tmp_path / "t.csv", "gpu,power_w", *["0,10"] * 20, *["0,100"] * 40)
    with pytest.warns(gt.TelemetryWarning, match="begin with the first step"):
        assert training.epochs(FORMAT_1, trace, interval=1)["power_w"].to_list() == [10, 100]
    assert training.epochs(FORMAT_1, trace, interval=1, offset_s=20)["power_w"].to_list() == [100, 100]


def test_what_energy_needs_is_named():
    with pytest.raises(gt.TelemetryError, match="power or energy"):
        training.epochs(FORMAT_1, gpu(gpu_util=[0.5, 0.5]))
    with pytest.raises(gt.TelemetryError, match="start_s"):
        training.epochs({"wait_s": 1, "compute_s": 1}, gpu(power_w=[5, 5]))


def test_accelerate_must_prepare_the_loader_first(torch, request):
    accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")
    accelerator, loader = accelerate.Accelerator(cpu=True), torch.utils.data.DataLoader(range(8), batch_size=2)
    request.addfinalizer(lambda: accelerator.state._reset_state(True))  # it is the whole process's
    with pytest.warns(gt.TelemetryWarning, match=r"record\(accelerator.prepare\(loader\)"):
        list(accelerator.prepare(training.record(loader)))
    recorded = training.record(accelerator.prepare(loader))
    assert accelerator.prepare(recorded) is recorded
    assert [accelerator.gradient_state.end_of_dataloader for _ in recorded] == [False, False, False, True]
    assert recorded.to_frame().height == 4
    assert type(accelerator.skip_first_batches(recorded, 1)).__name__ == "DataLoaderShard"


def test_only_a_prepared_loader_lends_the_recorder_its_type(torch, monkeypatch):
    """A stand-in takes the place of Accelerate."""
    plain = torch.utils.data.DataLoader
    shard = type("DataLoaderShard", (plain,), {"__module__": "accelerate.data_loader"})
    monkeypatch.setitem(sys.modules, "accelerate.state", types.SimpleNamespace(is_initialized=lambda: True))
    early, late = training.record(plain(range(2))), training.record(shard(range(2)))
    assert isinstance(late, shard) and not isinstance(early, plain)
    assert type(copy.copy(late)) is training.StepRecorder
    with pytest.warns(gt.TelemetryWarning, match="Prepare it first") as caught:
        assert len([*early, *early, *late]) == 6
    assert len(caught) == 1
    with pytest.raises(gt.TelemetryError, match="workers of a DataLoaderShard cannot be changed"):
        training.sweep_workers(late)


def test_a_loader_that_no_framework_can_shard_is_warned_of(torch, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    data = torch.utils.data
    with pytest.warns(gt.TelemetryWarning, match="DistributedSampler"):
        list(training.record(data.DataLoader(range(4), shuffle=True)))
    with warnings.catch_warnings(action="error"):
        list(training.record(data.DataLoader(range(4), sampler=data.DistributedSampler(range(4), 2, rank=0))))


def test_a_recorder_survives_being_sent_to_another_process():
    assert list(pickle.loads(pickle.dumps(training.record([1, 2])))) == [1, 2]


def test_recording_needs_neither_torch_nor_matplotlib():
    code = (
        "import sys, gputelemetry as gt; list(gt.training.record([1])); print({'torch', 'matplotlib'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
