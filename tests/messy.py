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


def messy_machine(seed, folder):
    """Samples, and jobs that overlap, share nodes and outlast the samples."""
    rng = random.Random(seed)
    sizes = {f"n{number}": rng.randint(1, 3) for number in range(4)}
    rows = []
    for node, size in sizes.items():
        counters = [name for name in COUNTERS if rng.random() < 0.75] if rng.random() < 0.85 else ["power_w"]
        step_s = rng.choice([5, 10, 10, 45])
        for index in range(size):
            rows += messy_series(rng, node, index, step_s, counters)
    jobs = []
    for number in range(9):
        hosts, start = rng.sample(sorted(sizes), rng.randint(1, 3)), rng.randrange(-100, SPAN_S)
        gpus = max(sum(sizes[host] for host in hosts) - (rng.random() < 0.15), 1)
        jobs.append((str(number + 1), start, start + rng.choice([7, 90, 400, 1400]), ",".join(hosts), gpus))
    schema = {"time": pl.Int64, "node": pl.String, "gpu": pl.Int16}
    schema |= {name: pl.Float64 if name == "energy_j" else pl.Float32 for name in COUNTERS}
    return pl.DataFrame(rows, schema), sacct(folder / "sacct.txt", *jobs)
