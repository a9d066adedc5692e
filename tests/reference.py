"""docs/metrics.md in plain Python, a sample at a time. It shares no code with the package."""

from collections import Counter, defaultdict
from itertools import groupby, pairwise
from statistics import fmean

DIRECT = ("gpu_util", "gr_active", "sm_active")
PIPES = ("fp64_active", "fp32_active", "fp16_active", "tensor_active")
AVERAGED = (*DIRECT, *PIPES, "dram_active", "power_w", "hbm_used_mib")
SECOND = 10**6


def known(sample, names):
    return [sample[name] for name in names if sample.get(name) is not None]


def activity(sample):
    direct = known(sample, DIRECT)
    return direct[0] if direct else max(known(sample, (*PIPES, "dram_active")), default=None)


def mean(values):
    values = [value for value in values if value is not None]
    return fmean(values) if values else None


def by_gpu(samples):
    groups = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample["time"]):
        groups[sample["node"], sample["gpu"]].append(sample)
    return groups


def interval(samples, default):
    beats = [sample for sample in samples if activity(sample) is not None] or samples
    spacings = Counter(
        round(float(f"{after['time'] - before['time']:.2g}"))
        for series in by_gpu(beats).values()
        for before, after in pairwise(series)
    )
    return min(spacings, key=lambda spacing: (-spacings[spacing], spacing), default=default)


def node_size(samples, job):
    """The highest index, plus one, of a GPU that reported during the job, or twice before its end. 0 if none did."""
    times = {gpu: [s["time"] for s in samples if s["gpu"] == gpu and s["time"] < job["end"]] for gpu in range(8)}
    return max((gpu + 1 for gpu, own in times.items() if len(own) > 1 or (own and own[0] >= job["start"])), default=0)


def job_table(samples, jobs, *, paper=False, default_interval=SECOND):
    """`samples` are dicts; `jobs` are dicts with job_id, start, end, hosts and gpus. Times are microseconds."""
    on_node = defaultdict(list)
    for sample in samples:
        on_node[sample["node"]].append(sample)
    sizes = {job["job_id"]: {node: node_size(on_node[node], job) for node in job["hosts"]} for job in jobs}

    def is_exact(job):
        known = [size for size in sizes[job["job_id"]].values() if size]
        return not known or job["gpus"] >= sum(known) + min(known) * (len(job["hosts"]) - len(known))

    exact = list(filter(is_exact, jobs))

    def owner(node, gpu, time):
        running = [job for job in exact if job["start"] <= time < job["end"]]
        running = [job for job in running if gpu < sizes[job["job_id"]].get(node, 0)]
        return max(running, key=lambda job: (job["start"], job["job_id"]), default=None)

    moments = sorted({job[edge] for job in jobs for edge in ("start", "end")})
    rows = {}
    for job in jobs:
        if job not in exact:
            hours = job["gpus"] * (job["end"] - job["start"]) / 3600e6
            rows[job["job_id"]] = {"attribution": "ambiguous", "bound": "unknown", "gpu_hours": hours, "coverage": None}
            continue
        held, stretches = 0, []
        gpus = [(node, gpu) for node, size in sizes[job["job_id"]].items() for gpu in range(size)]
        for node, gpu in gpus:
            for is_mine, steps in groupby(
                pairwise(moments), lambda step, g=(node, gpu), j=job: owner(*g, step[0]) is j
            ):
                steps = list(steps)
                if is_mine:
                    held += steps[-1][1] - steps[0][0]
                    own = (s for s in on_node[node] if s["gpu"] == gpu and steps[0][0] <= s["time"] < steps[-1][1])
                    stretches += by_gpu(own).values()
        gpu_time = job["gpus"] * (held / len(gpus) if gpus else job["end"] - job["start"])
        spacing = max(interval(on_node[node], default_interval) for node in job["hosts"])
        rows[job["job_id"]] = {"attribution": "exact", **_metrics(stretches, job["start"], gpu_time, spacing, paper)}
        if gpu_time == job["gpus"] * (job["end"] - job["start"]):  # the split is only approximate under suspension
            rows[job["job_id"]] |= _hours(stretches, job, spacing, 0 if paper else 0.005)
    return rows


def _hours(stretches, job, spacing, threshold):
    """Nothing if a GPU was seen but not used: with gaps, the split is then only approximate too."""
    window, cells = max(60 * SECOND, 2 * spacing), defaultdict(list)
    for stretch in stretches:
        active = [sample for sample in stretch if activity(sample) is not None]
        if active and mean(map(activity, active)) <= threshold:
            return {}
        for number, inside in groupby(active, lambda sample: (sample["time"] - job["start"]) // window):
            cells[number].append(mean(map(activity, inside)))
    working = [number for number, means in cells.items() if max(means) > threshold]
    hours = dict.fromkeys(("busy", "imbalance", "stalled", "startup", "tail", "unused"), 0.0)
    for number, means in cells.items():
        length = min(window, job["end"] - job["start"] - number * window) / 3600e6
        for own in means:
            shares = {"busy": own, "imbalance": max(means) - own, "stalled": 1 - max(means)}
            if not min(working) <= number <= max(working):
                shares = {"startup" if number < min(working) else "tail": 1}
            for part, share in shares.items():
                hours[part] += share * length
    hours["unobserved"] = job["gpus"] * (job["end"] - job["start"]) / 3600e6 - sum(hours.values())
    return {f"hours_{part}": spent for part, spent in hours.items()}


def _metrics(stretches, start, gpu_time, spacing, paper):
    threshold, window = 0 if paper else 0.005, max(60 * SECOND, 2 * spacing)
    samples = [sample for stretch in stretches for sample in stretch]
    gpus = by_gpu(samples)
    means = {key: value for key, own in gpus.items() if (value := mean(map(activity, own))) is not None}
    used = [key for key in means if means[key] > threshold]
    unused = [
        key
        for key in means
        if key not in used
        and any(known(sample, DIRECT) for sample in gpus[key])
        and (mean(sample.get("power_w") for sample in gpus[key]) or 0) < 200
    ]
    energy, stale = _energy(stretches, window)
    is_stale = stale > sum(stretch[-1]["time"] - stretch[0]["time"] for stretch in stretches) / 2
    peaks = {key: max(activity(sample) or 0 for sample in gpus[key]) for key in used}
    observed = sum(activity(sample) is not None for sample in samples)
    return {
        "gpu_hours": gpu_time / 3600e6,
        "coverage": min(observed * spacing / gpu_time, 1) if gpu_time else 0,
        "activity_mean": mean(means.values()),
        **{f"{name}_mean": mean(mean(s.get(name) for s in own) for own in gpus.values()) for name in AVERAGED},
        "unused_gpus": len(unused) if means else None,
        "spatial_imbalance": _spatial(samples, start, window, threshold) if used else None,
        "temporal_imbalance": max(1 - means[key] / peaks[key] for key in used) if used and not is_stale else None,
        "hbm_peak_mib": max((value for sample in samples for value in known(sample, ["hbm_used_mib"])), default=None),
        **energy,
        **_roofline(samples, means, used, unused, paper),
    }


def _spatial(samples, start, window, threshold):
    windows = defaultdict(list)
    for sample in samples:
        if activity(sample) is not None:
            windows[(sample["time"] - start) // window].append(sample)
    cells = [[mean(map(activity, own)) for own in by_gpu(inside).values()] for inside in windows.values()]
    return mean(1 - mean(means) / max(means) for means in cells if max(means) > threshold)


def _roofline(samples, means, used, unused, paper):
    if not used:
        is_idle = means and len(unused) == len(means)
        return {"bound": "idle" if is_idle else "unknown", "compute_share": None, "roof_fraction": None}
    total = compute = direct_work = direct_activity = 0
    for sample in samples:
        pipes, dram = known(sample, PIPES[:1] if paper else PIPES), sample.get("dram_active")
        if pipes and dram is not None:
            work = max(*pipes, dram)
            weight = (work > 0) if paper else work
            total += weight
            compute += weight if max(pipes) > dram else 0
            if known(sample, DIRECT):
                direct_work += work
                direct_activity += activity(sample)
    roof = min(direct_work / direct_activity, 1) if direct_activity else None
    if not total or (not paper and roof is not None and roof < 0.01):
        return {"bound": "unknown", "compute_share": None, "roof_fraction": roof}
    return {
        "bound": "compute" if compute / total > 0.5 else "memory",
        "compute_share": compute / total,
        "roof_fraction": roof,
    }


def _energy(stretches, window):
    joules = measured = stale = 0
    for stretch in stretches:
        flat = 0
        for before, after in pairwise(sample for sample in stretch if known(sample, ("energy_j", "power_w"))):
            step = after["time"] - before["time"]
            counters, powers = (known(before, [name]) + known(after, [name]) for name in ("energy_j", "power_w"))
            rise = counters[1] - counters[0] if len(counters) == 2 else None
            if rise is not None and 0 <= rise <= 3000 * (step / SECOND + 1):
                joules, measured = joules + rise, measured + step
            elif len(powers) == 2 and step <= window:
                joules, measured = joules + fmean(powers) * step / SECOND, measured + step
            if rise == 0 and powers != [0, 0]:
                flat += step
            else:
                stale, flat = stale + (flat if flat >= 300 * SECOND else 0), 0
        stale += flat if flat >= 300 * SECOND else 0
    measured -= stale
    if not measured:
        return {"energy_j": None, "energy_wh_per_gpu_hour": None}, stale
    return {"energy_j": joules, "energy_wh_per_gpu_hour": joules / measured * SECOND}, stale
