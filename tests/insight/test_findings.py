"""Where the hours went, and what is wrong with a job."""

import runpy

import polars as pl
import pytest
from helpers import PROJECT, REAL, T0, at, gpu, needs_real, node, sacct, together, write
from pytest import approx

import gputelemetry as gt
from gputelemetry.core.schema import HOURS
from gputelemetry.insight.rules import BY_ID

PIPES = {"fp64_active": 0.2, "fp32_active": 0, "fp16_active": 0, "tensor_active": 0}
HEALTHY = {"gpu_util": 0.9, **PIPES, "dram_active": 0.5, "power_w": 300}
QUIET = {"gpu_util": 0, **PIPES, "fp64_active": 0, "dram_active": 0, "power_w": 55}
SPINNING = QUIET | {"gpu_util": 1, "sm_active": 0.05, "power_w": 70}


def phases(*minutes_and_counters, gpus=4):
    frames, start = [], 0
    for minutes, counters in minutes_and_counters:
        frames.append(node(gpus=gpus, start=start, count=round(6 * minutes), **counters))
        start += 60 * minutes
    return together(*frames)


def only_finding(samples, **options):
    (finding,) = gt.classify(samples, **options).finding_details
    return finding


def test_the_seven_parts():
    def one(index, level):
        return gpu(index, gpu_util=[0] * 60 + [level] * 180 + [0] * 120)

    job = gt.classify(together(one(0, 0.8), one(1, 0.4), one(2, 0), gpu(3, count=360, power_w=60)))
    expected = {
        "busy": 0.6,
        "imbalance": 0.2,
        "stalled": 0.2,
        "startup": 1 / 3,
        "tail": 2 / 3,
        "unused": 1,
        "unobserved": 1,
    }
    assert {part: getattr(job, f"hours_{part}") for part in expected} == approx(expected)


def test_a_doubtful_gpu_is_unobserved_and_brings_no_advice():
    job = gt.classify(together(gpu(0, count=360, **HEALTHY), gpu(1, count=360, **QUIET | {"power_w": 300})))
    assert (job.hours_unobserved, job.hours_unused, job.findings) == (approx(1), 0, ["dead_counters"])


def test_hours_add_up_on_a_machine(simulated):
    table = gt.characterize(simulated / "store")
    assert table.select(pl.sum_horizontal(HOURS)).to_series().to_list() == approx(table["gpu_hours"].to_list())
    assert table.select(pl.min_horizontal(HOURS).min()).item() >= 0
    brief = gt.characterize(simulated / "store", findings=False)
    assert set(table.columns) - set(brief.columns) == {*HOURS, "findings", "finding_details"}


@pytest.mark.parametrize(
    "samples",
    [
        phases((60, HEALTHY)),
        phases((3, QUIET), (57, HEALTHY), (2, QUIET)),
        phases(*[(14, HEALTHY), (1, QUIET)] * 4),
        phases((30, HEALTHY | {"gpu_util": 0.4}), (1 / 6, HEALTHY), (30, HEALTHY | {"gpu_util": 0.4})),
        phases((30, HEALTHY | {"throttle_reasons": 1}), (5, HEALTHY | {"throttle_reasons": 4})),
        phases((30, HEALTHY), (15, SPINNING), (200, HEALTHY)),
    ],
    ids=["steady", "short start", "checkpoints", "one spike", "harmless throttle bits", "a wait that ended"],
)
def test_a_healthy_job_gets_none(samples):
    job = gt.classify(samples)
    assert job.findings == []
    assert "nothing to flag" in repr(job)


FOUR = [f"n1:{index}" for index in range(4)]
CASES = {
    "idle": (phases((60, QUIET)), None, 0, 4),
    "unused_gpus": (together(gpu(0, count=360, **HEALTHY), gpu(1, count=360, **QUIET)), ["n1:1"], 0, 1),
    "imbalanced": (
        together(*(gpu(index, count=360, **HEALTHY | {"gpu_util": 0.9 if index == 2 else 0.5}) for index in range(4))),
        ["n1:2"],
        0,
        1.2,
    ),
    "bursty": (phases(*[(0.5, HEALTHY | {"gpu_util": 1}), (0.5, QUIET)] * 60), None, 0, 2),
    "slow_start": (phases((15, QUIET), (45, HEALTHY)), None, 0, 1),
    "idle_tail": (phases((45, HEALTHY), (15, QUIET)), None, 2700, 1),
    "probable_hang": (phases((60, HEALTHY | {"sm_active": 0.8}), (120, SPINNING)), None, 3600, 8),
    "far_from_roofs": (phases((60, HEALTHY | {"fp64_active": 0.02, "dram_active": 0.03})), None, None, None),
    "throttled": (
        phases((30, HEALTHY | {"throttle_reasons": 0}), (30, HEALTHY | {"throttle_reasons": 0x40})),
        FOUR,
        1800,
        None,
    ),
    "hbm_near_full": (phases((60, HEALTHY | {"hbm_used_mib": 40000, "hbm_total_mib": 40960})), FOUR, None, None),
    "low_coverage": (together(gpu(0, count=360, **HEALTHY), gpu(1, count=180, **HEALTHY)), None, None, 0.5),
    "dead_counters": (phases((30, QUIET | {"gpu_util": 1, "sm_active": 0, "power_w": 300})), FOUR, 0, None),
    "stale_counters": (gpu(count=61, **HEALTHY, energy_j=1e6), ["n1:0"], 0, 1 / 6),
    "partial_counters": (gpu(count=360, gpu_util=0.9, tensor_active=0.01, dram_active=0.04), None, None, None),
    "energy_mismatch": (
        gpu(gpu_util=0.5, power_w=65, energy_j=[22e3 * n / 60 for n in range(61)]),
        ["n1:0"],
        None,
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_finding_says_where_since_when_and_how_much(name):
    samples, where, since, gpu_hours = CASES[name]
    finding = only_finding(samples)
    assert (finding["id"], finding["where"]) == (name, where)
    assert (finding["since"], finding["gpu_hours"]) == (None if since is None else at(since), approx(gpu_hours))
    assert any(character.isdigit() for character in finding["evidence"])
    assert finding["advice"]


def test_findings_that_need_a_record(tmp_path):
    lines = [f"{job}|{T0}|{T0 + 3600}|n{job}|gres/gpu={gpus}|gpu&hbm80g" for job, gpus in ((1, 4), (2, 1))]
    records = write(tmp_path / "sacct.txt", "JobID|Start|End|NodeList|AllocTRES|Constraints", *lines)
    samples = together(*(node(name, count=360, **HEALTHY, hbm_used_mib=20000) for name in ("n1", "n2")))
    oversized, shared = (only_finding(samples, jobs=records, job=job) for job in (1, 2))
    assert (oversized["id"], shared["id"]) == ("hbm_oversized", "ambiguous_gpus")
    assert "miss a peak" in oversized["advice"]


@pytest.mark.parametrize(
    ("samples", "findings"),
    [
        (phases((20, {"fp64_active": 0, "dram_active": 0}), (40, {"fp64_active": 0.1, "dram_active": 0.9})), []),
        (phases((60, HEALTHY), (60, SPINNING | {"sm_active": 0, "power_w": 300})), ["dead_counters"]),
        (phases((60, QUIET | {"energy_j": 5e5})), ["stale_counters"]),
    ],
    ids=["only a lower bound", "counters die midway", "frozen at zero"],
)
def test_users_are_not_blamed_on_weak_evidence(samples, findings):
    assert gt.classify(samples).findings == findings


def test_a_gap_is_not_a_slow_start(tmp_path):
    samples = together(node(start=1200, count=6, **QUIET), node(start=1260, count=234, **HEALTHY))
    assert gt.classify(samples, jobs=sacct(tmp_path / "s", (1, 0, 3600, "n1", 4))).findings == ["low_coverage"]


@pytest.mark.parametrize(
    ("lines", "findings"),
    [
        (["[findings.slow_start]", "min_share = 0.3"], []),
        (["[findings.slow_start]", "enabled = false"], []),
        (["[findings.slow_start]", "exempt_qos = ['debug']"], []),
        (["[findings]", "exempt_accounts = ['m1']"], []),
        (["[findings]", "exempt_users = ['u2']", "[findings.idle]", "exempt_users = ['u1']"], ["slow_start"]),
    ],
)
def test_a_site_changes_limits_and_exempts(lines, findings, tmp_path):
    records = write(
        tmp_path / "s",
        "JobID|User|Account|QOS|Start|End|NodeList|AllocTRES",
        f"1|u1|m1|debug|{T0}|{T0 + 3600}|n1|gres/gpu=4",
    )
    assert (
        gt.classify(CASES["slow_start"][0], jobs=records, site=write(tmp_path / "site.toml", *lines)).findings
        == findings
    )


@pytest.mark.parametrize(
    "line", ["findings.slow = {}", "findings.bursty.min = 1", "findings.bursty.min_seconds = 'a'", "findings.idle = 1"]
)
def test_a_misspelt_rule_is_refused(line, tmp_path):
    with pytest.raises(gt.TelemetryError, match=r"site\.toml"):
        gt.classify(gpu(count=2, gpu_util=1), site=write(tmp_path / "site.toml", line))


def test_a_trace_without_a_clock_counts_from_its_start():
    samples = CASES["idle_tail"][0].with_columns(pl.col("time").dt.epoch("s") - T0 + 500)
    assert "From 45 min into the job." in repr(gt.classify(samples))


def test_planted_problems_are_recovered(tmp_path):
    scores = runpy.run_path(str(PROJECT / "benchmarks/findings.py"))["scores"](seed=11, folder=tmp_path)
    assert set(scores["id"]) == set(BY_ID) - {"impossible_power"}  # which the default machine does not play
    assert scores.filter((pl.col("cases") < 30) | (pl.min_horizontal("precision", "recall") < 0.95)).is_empty(), scores


@needs_real
def test_real_traces():
    split, mnist, even = (
        gt.classify(REAL / name).findings
        for name in (
            "h100/h100x8_train_infer_split.csv.gz",
            "dcgmi/a100_mnist_train.txt",
            "h100/h100x8_grad_accum.csv.gz",
        )
    )
    assert "imbalanced" in split and "unused_gpus" in mnist
    assert not {"imbalanced", "unused_gpus"} & set(even)


def test_every_finding_and_limit_is_documented():
    text = (PROJECT / "docs/findings.md").read_text()
    assert [name for rule in BY_ID.values() for name in (rule.id, *rule.limits) if f"`{name}`" not in text] == []
