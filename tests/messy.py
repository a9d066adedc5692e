"""Seeded, messy machines for the property tests. Their samples are simulated."""

import random

import polars as pl
import reference
from helpers import T0, sacct

SPAN_S = 1500
COUNTERS = (*reference.AVERAGED, "energy_j")


def messy_series(rng, node, index, step_s, counters):
    """Phases of work, idling and frozen counters, with jitter, gaps, nulls and resets."""
    energy, null_share = rng.uniform(1e6, 1e9), rng.choice([0, 0.03, 0.4])
    rows, time, phase_end = [], rng.uniform(0, step_s), 0
    while time < SPAN_S:
        if time >= phase_end:
            phase_end, level = time + rng.uniform(30, 900), rng.choice([0, 0, 0.004, rng.random(), rng.random()])
            is_frozen, roof, idle_w = rng.random() < 0.2, rng.choice([0.004, 1, 1]), rng.choice([50, 50, 260])
        power = idle_w + 200 * level * rng.random()
        energy = rng.uniform(0, 100) if rng.random() < 0.01 else energy + (0 if is_frozen else power * step_s)
        energy += 1e6 * (rng.random() < 0.005)
        values = {name: level * rng.random() * (1 if name in reference.DIRECT else roof) for name in counters}
        values |= {"power_w": power, "energy_j": energy, "hbm_used_mib": float(rng.randrange(40000))}
        row = {name: values[name] for name in counters if rng.random() >= null_share}
        rows.append({"time": T0 * 10**6 + round(time * 10**6), "node": node, "gpu": index, **row})
        time += step_s * rng.uniform(0.99, 1.01) * (rng.choice([2, 5, 30]) if rng.random() < 0.02 else 1)
    return rows


def with_odd_sampling(rng, rows):
    """One GPU's rows with what real samplers do: another rate, counters apart, a clock step, or a bad sensor."""
    middle = rows[len(rows) // 2]["time"]
    match rng.randrange(7):
        case 0:
            return [row for at, row in enumerate(rows) if row["time"] < middle or at % 4 == 0]
        case 1:
            return [row | ({"gpu_util": None} if at % 5 else {}) for at, row in enumerate(rows)]
        case 2:
            return [row | ({"power_w": None, "energy_j": None} if at % 14 else {}) for at, row in enumerate(rows)]
        case 3:
            return [row | {"time": row["time"] - 17_300_000 * (row["time"] >= middle)} for row in rows]
        case 4:
            return [row | {"energy_j": 10 * row.get("power_w", 100)} for row in rows]
        case 5:
            spikes = ({} if at % 9 else {"power_w": rng.choice([0, 2500])} for at in range(len(rows)))
            return [row | {"power_limit_w": 500} | spike for row, spike in zip(rows, spikes, strict=True)]
    # Rounded, so that no slice ends between the two rows of a sample.
    rows = [row | {"time": row["time"] // 10**4 * 10**4} for row in rows]
    later = ("node", "gpu", "dram_active", "power_w")
    return [
        *(row | dict.fromkeys(later[2:]) for row in rows),
        *({name: row.get(name) for name in later} | {"time": row["time"] + 3000} for row in rows),
    ]


def messy_machine(seed, folder):
    """Samples, and jobs that overlap, share nodes and outlast the samples. Odd seeds are sampled oddly too."""
    rng = random.Random(seed)
    sizes = {f"n{number}": rng.randint(1, 3) for number in range(4)}
    rows = []
    for node, size in sizes.items():
        counters = [name for name in COUNTERS if rng.random() < 0.75] if rng.random() < 0.85 else ["power_w"]
        step_s = rng.choice([5, 10, 10, 45])
        for index in range(size):
            series = messy_series(rng, node, index, step_s, counters)
            rows += with_odd_sampling(rng, series) if seed % 2 else series
    jobs = []
    for number in range(9):
        hosts, start = rng.sample(sorted(sizes), rng.randint(1, 3)), rng.randrange(-100, SPAN_S)
        gpus = max(sum(sizes[host] for host in hosts) - (rng.random() < 0.15), 1)
        jobs.append((str(number + 1), start, start + rng.choice([7, 90, 400, 1400]), ",".join(hosts), gpus))
    schema = {"time": pl.Int64, "node": pl.String, "gpu": pl.Int16}
    schema |= {name: pl.Float64 if name == "energy_j" else pl.Float32 for name in (*COUNTERS, "power_limit_w")}
    return pl.DataFrame(rows, schema), sacct(folder / "sacct.txt", *jobs)
