"""docs/metrics.md in plain Python, a sample at a time. It shares no code with the package."""

from collections import Counter, defaultdict
from itertools import groupby, pairwise, product
from math import inf
from operator import methodcaller
from statistics import fmean, median

DIRECT = ("gpu_util", "gr_active", "sm_active")
PIPES = ("fp64_active", "fp32_active", "fp16_active", "tensor_active")
AVERAGED = (*DIRECT, *PIPES, "dram_active", "power_w", "hbm_used_mib")
SECOND = 10**6


def known(sample, names):
    return [sample[name] for name in names if sample.get(name) is not None]


def activity(sample):
    if sample["direct"]:
        return next(iter(known(sample, sample["direct"])), None)
    return max(known(sample, (*PIPES, "dram_active")), default=None)


def time_mean(samples, value_of):
    pairs = [(value, sample["interval"]) for sample in samples if (value := value_of(sample)) is not None]
    return fmean(*zip(*pairs, strict=True)) if pairs else None


def mean(values):
    values = [value for value in values if value is not None]
    return fmean(values) if values else None


def by_gpu(samples):
    groups = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample["time"]):
        groups[sample["node"], sample["gpu"]].append(sample)
    return groups


def as_one_series(samples):
    """One GPU's rows, with those merged that come within half a second and have no counter in common."""
    merged, last_time = [], None
    for sample in samples:
        readings = {
            name: value for name, value in sample.items() if value is not None and name not in ("time", "node", "gpu")
        }
        if merged and sample["time"] - last_time < SECOND / 2 and not known(merged[-1], readings):
            merged[-1] |= readings
        else:
            merged.append(dict(sample))
        last_time = sample["time"]
    return merged


def direct_counters(own):
    rows = [sample for sample in own if known(sample, DIRECT)]
    for count, name in enumerate(DIRECT, 1):
        has = [sample.get(name) is not None for sample in rows]
        if any(has):
            is_slower = sum(has) >= 4 and sum(a and b for a, b in pairwise(has)) < sum(has) / 4
            return DIRECT[:count] if is_slower else DIRECT
    return ()


def long_runs(times):
    """The first time and the median of each run of like spacings that is too long for chance."""
    runs = []
    for before, after in pairwise(times):
        if runs and 1 / 1.15 <= (after - before) / runs[-1][1][-1] <= 1.15:
            runs[-1][1].append(after - before)
        else:
            runs.append((before, [after - before]))
    runs = [(first, len(spacings), median(spacings)) for first, spacings in runs if len(spacings) >= 4]
    base = min((level for _, _, level in runs), default=1)
    return [(first, level) for first, n, level in runs if level / base < 1.3 or n * (level / base - 1) >= 11.5]


def with_rates(gpus, spans, default):
    """A node's samples in each GPU's span, each with its `interval` and the `direct` counters that count."""
    rows, timed, runs = {}, {}, {}
    for key, (start, end) in spans.items():
        series = gpus[key]
        if own := [sample for sample in series if start <= sample["time"] < end]:
            earlier = [sample for sample in series if start - 3600 * SECOND <= sample["time"] < start][-64:]
            powers = [sample["time"] for sample in own if known(sample, ["power_w"])]
            spacings = sorted(after - before for before, after in pairwise(powers)) or [0]
            facts = {"direct": direct_counters(own), "power_interval": spacings[int((len(spacings) - 1) / 10 + 0.5)]}
            rows[key] = [sample | facts for sample in earlier + own]
            is_silent = all(activity(sample) is None for sample in rows[key][len(earlier) :])
            timed[key] = [sample["time"] for sample in rows[key] if is_silent or activity(sample) is not None]
            runs[key] = long_runs(timed[key])
    levels = sorted(level for own in runs.values() for _, level in own)

    def regime(key, time):
        level = next((level for first, level in reversed(runs[key]) if first <= time), runs[key] and runs[key][0][1])
        return sum(faster * 1.3 <= slower <= (level or 0) for faster, slower in pairwise(levels))

    own_spacings, all_spacings = defaultdict(Counter), defaultdict(Counter)
    for key, times in timed.items():
        for before, after in pairwise(times):
            for spacings in (all_spacings, own_spacings)[: 1 + (before >= spans[key][0])]:
                spacings[regime(key, before)][round(float(f"{after - before:.2g}"))] += 1

    def interval(key, time):
        number = regime(key, max(time, next(time for time in timed[key] if time >= spans[key][0])))
        counts = own_spacings[number] if own_spacings[number].total() >= 30 else all_spacings[number]
        return min(counts, key=lambda spacing: (-counts[spacing], spacing), default=default)

    return [s | {"interval": interval(key, s["time"])} for key in rows for s in rows[key] if s["time"] >= spans[key][0]]


def with_believed_power(sample):
    power, limit, direct = sample.get("power_w"), sample.get("power_limit_w"), known(sample, DIRECT)
    is_spike = power is not None and limit is not None and power > 2 * limit
    is_dead = power == 0 and direct and (max(direct) > 0.05 or sample.get("energy_j") is None)
    return sample | {"power_w": None} if is_spike or is_dead else sample


def node_size(samples, job):
    """The highest index, plus one, of a GPU that reported during the job, or twice before its end. 0 if none did."""
    times = {gpu: [s["time"] for s in samples if s["gpu"] == gpu and s["time"] < job["end"]] for gpu in range(8)}
    return max((gpu + 1 for gpu, own in times.items() if len(own) > 1 or (own and own[0] >= job["start"])), default=0)


def job_table(samples, jobs, *, paper=False, default_interval=SECOND):
    """`samples` are dicts; `jobs` are dicts with job_id, start, end, hosts and gpus. Times are microseconds."""
    on_node = defaultdict(list)
    for (node, _), series in by_gpu(samples).items():
        on_node[node] += as_one_series(series)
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
        held, stretches = defaultdict(list), []
        gpus = [(node, gpu) for node, size in sizes[job["job_id"]].items() for gpu in range(size)]
        for key, (since, until) in product(gpus, pairwise(moments)):
            if owner(*key, since) is job:
                goes_on = held[key] and held[key][-1][1] == since
                held[key].append((held[key].pop()[0] if goes_on else since, until))
        for node in job["hosts"]:
            spans = {key: (own[0][0], own[-1][1]) for key, own in held.items() if key[0] == node}
            for key, own in by_gpu(with_rates(by_gpu(on_node[node]), spans, default_interval)).items():
                turns = (
                    [with_believed_power(s) for s in own if since <= s["time"] < until] for since, until in held[key]
                )
                stretches += filter(None, turns)
        held_time = sum(until - since for own in held.values() for since, until in own)
        gpu_time = job["gpus"] * (held_time / len(gpus) if gpus else job["end"] - job["start"])
        spacing = max((sample["interval"] for stretch in stretches for sample in stretch), default=0)
        rows[job["job_id"]] = {"attribution": "exact", **_metrics(stretches, job["start"], gpu_time, spacing, paper)}
        if gpu_time == job["gpus"] * (job["end"] - job["start"]):  # the split is only approximate under suspension
            rows[job["job_id"]] |= _hours(stretches, job, spacing, 0 if paper else 0.005)
    return rows


def _hours(stretches, job, spacing, threshold):
    """Nothing if a GPU was seen but not used: with gaps, the split is then only approximate too."""
    window, cells = max(60 * SECOND, 2 * spacing), defaultdict(list)
    for stretch in stretches:
        active = [sample for sample in stretch if activity(sample) is not None]
        if active and time_mean(active, activity) <= threshold:
            return {}
        for number, inside in groupby(active, lambda sample: (sample["time"] - job["start"]) // window):
            cells[number].append(time_mean(inside, activity))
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
    if working:
        _move_idle_edges(hours, stretches, job, window, working, threshold)
    if not all(known(sample, DIRECT) for stretch in stretches for sample in stretch if activity(sample) is not None):
        if any(known(sample, DIRECT) for stretch in stretches for sample in stretch):
            return {}
        hours |= dict.fromkeys(("imbalance", "stalled", "startup", "tail"), 0.0)
    hours["unobserved"] = job["gpus"] * (job["end"] - job["start"]) / 3600e6 - sum(hours.values())
    split = {f"busy_hours_{part}": share * hours["busy"] for part, share in _busy_shares(stretches).items()}
    return {f"hours_{part}": spent for part, spent in hours.items()} | split


def _move_idle_edges(hours, stretches, job, window, working, threshold):
    """Six or more idle samples before the first work, or after the last, are not a stall."""
    samples = [sample for stretch in stretches for sample in stretch]
    times, interval = [sample["time"] for sample in samples], max(sample["interval"] for sample in samples)
    at_work = [sample["time"] for sample in samples if (activity(sample) or 0) > threshold]
    since = max(job["start"] + min(working) * window, min(times))
    until = min(job["start"] + (max(working) + 1) * window, job["end"], max(times) + interval)
    gpus = len(by_gpu(sample for sample in samples if activity(sample) is not None))
    in_earnest = min(_first_in_earnest(own, threshold) for own in by_gpu(samples).values())
    first = in_earnest if in_earnest < job["start"] + (min(working) + 1) * window else min(at_work)
    for part, idle in (("startup", first - since), ("tail", until - max(at_work) - interval)):
        moved = min(idle * gpus / 3600e6, hours["stalled"]) if idle > 5.5 * interval else 0
        hours[part], hours["stalled"] = hours[part] + moved, hours["stalled"] - moved


def _first_in_earnest(own, threshold):
    active = [sample for sample in own if activity(sample)]
    runs_high = active and time_mean(active, lambda sample: activity(sample) ** 2) >= 0.75 * time_mean(active, activity)
    return min((s["time"] for s in active if activity(s) > (0.5 if runs_high else threshold)), default=inf)


def _busy_shares(stretches):
    """Those parts of the busy hours that the counters can tell."""
    gpus = by_gpu(sample for stretch in stretches for sample in stretch).values()

    def sms(sample):
        return (
            min([sample["sm_active"], *filter(_is_known, [activity(sample)])]) if known(sample, ["sm_active"]) else None
        )

    def roof(sample):
        if known(sample, PIPES) and known(sample, ["dram_active"]):
            return min(
                [max(known(sample, (*PIPES, "dram_active"))), *filter(_is_known, [sms(sample), activity(sample)])]
            )
        return None

    def share(value_of):
        level = busy = 0
        for own in gpus:
            if _is_known(time_mean(own, value_of)) and _is_known(time_mean(own, activity)):
                seen = sum(sample["interval"] for sample in own if _is_known(activity(sample)))
                level, busy = level + seen * time_mean(own, value_of), busy + seen * time_mean(own, activity)
        return min(level / busy, 1) if busy else None

    s, w = share(sms), share(roof)
    shares = {} if w is None else {"at_roof": w}
    if s is not None and w is not None:
        shares["below_roof"] = (s := max(s, w)) - w
    if s is not None and any(known(sample, DIRECT[:2]) for own in gpus for sample in own):
        shares["sms_idle"] = 1 - s
    return shares


def _is_known(value):
    return value is not None


def _metrics(stretches, start, gpu_time, spacing, paper):
    threshold, window = 0 if paper else 0.005, max(60 * SECOND, 2 * spacing)
    samples = [sample for stretch in stretches for sample in stretch]
    gpus = by_gpu(samples)
    means = {key: value for key, own in gpus.items() if (value := time_mean(own, activity)) is not None}
    used = [key for key in means if means[key] > threshold]
    unused = [
        key
        for key in means
        if key not in used
        and any(known(sample, DIRECT) for sample in gpus[key])
        and (time_mean(gpus[key], methodcaller("get", "power_w")) or 0) < _idle_below_w(gpus[key])
    ]
    energy, stale = _energy(stretches, window)
    is_stale = stale > sum(stretch[-1]["time"] - stretch[0]["time"] for stretch in stretches) / 2
    peaks = {key: max(activity(sample) or 0 for sample in gpus[key]) for key in used}
    observed = sum(sample["interval"] for sample in samples if activity(sample) is not None)
    return {
        "gpu_hours": gpu_time / 3600e6,
        "coverage": min(observed / gpu_time, 1) if gpu_time else 0,
        "activity_mean": mean(means.values()),
        **{
            f"{name}_mean": mean(time_mean(own, methodcaller("get", name)) for own in gpus.values())
            for name in AVERAGED
        },
        "unused_gpus": len(unused) if means else None,
        "spatial_imbalance": _spatial(samples, start, window, threshold) if used else None,
        "temporal_imbalance": max(1 - means[key] / peaks[key] for key in used) if used and not is_stale else None,
        "hbm_peak_mib": max((value for sample in samples for value in known(sample, ["hbm_used_mib"])), default=None),
        **energy,
        **_roofline(samples, means, used, unused, paper),
    }


def _idle_below_w(samples):
    limit = max((value for sample in samples for value in known(sample, ["power_limit_w"])), default=None)
    return 200 if limit is None else min(max(limit / 2, 200), 0.8 * limit)


def _spatial(samples, start, window, threshold):
    windows = defaultdict(list)
    for sample in samples:
        if activity(sample) is not None:
            windows[(sample["time"] - start) // window].append(sample)
    cells = [[time_mean(own, activity) for own in by_gpu(inside).values()] for inside in windows.values()]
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
            weight = ((work > 0) if paper else work) * sample["interval"]
            total += weight
            compute += weight if max(pipes) > dram else 0
            if known(sample, sample["direct"]):
                direct_work += work * sample["interval"]
                direct_activity += activity(sample) * sample["interval"]
    roof = min(direct_work / direct_activity, 1) if direct_activity else None
    if not total or (not paper and roof is not None and roof < 0.01):
        return {"bound": "unknown", "compute_share": None, "roof_fraction": roof}
    return {
        "bound": "compute" if compute / total > 0.5 else "memory",
        "compute_share": compute / total,
        "roof_fraction": roof,
    }


def _energy(stretches, window):
    gpus = defaultdict(list)
    for stretch in stretches:
        gpus[stretch[0]["node"], stretch[0]["gpu"]].append(stretch)
    joules, measured, stale = map(
        sum, zip((0, 0, 0), *(_gpu_energy(own, window) for own in gpus.values()), strict=True)
    )
    if measured == stale:
        return {"energy_j": None, "energy_wh_per_gpu_hour": None}, stale
    return {"energy_j": joules, "energy_wh_per_gpu_hour": joules / (measured - stale) * SECOND}, stale


def _gpu_energy(stretches, window):
    by_counter = by_power = signed = measured = stale = steps = falls = 0
    for stretch in stretches:
        flat = 0
        for before, after in pairwise(sample for sample in stretch if known(sample, ("energy_j", "power_w"))):
            step = after["time"] - before["time"]
            counters, powers = (known(before, [name]) + known(after, [name]) for name in ("energy_j", "power_w"))
            rise = counters[1] - counters[0] if len(counters) == 2 else None
            is_short = len(powers) == 2 and step <= max(window, 2 * before["power_interval"])
            trapezoid = fmean(powers) * step / SECOND if is_short else None
            joules = rise if rise is not None and 0 <= rise <= 3000 * (step / SECOND + 1) else trapezoid
            if joules is not None:
                by_counter, by_power = by_counter + joules, by_power + (joules if trapezoid is None else trapezoid)
                measured, steps = measured + step, steps + 1
            falls += rise is not None and rise < 0
            signed += rise if rise is not None and -rise <= min(counters[0] / 2, 180_000) else joules or 0
            if rise == 0 and powers != [0, 0]:
                flat += step
            else:
                stale, flat = stale + (flat if flat >= 300 * SECOND else 0), 0
        stale += flat if flat >= 300 * SECOND else 0
    if falls >= max(2, steps / 4) or (measured >= 2 * SECOND and by_counter < by_power / 4 and not stale):
        return by_power, measured, stale
    return min(by_counter, signed) if signed > 0 else by_counter, measured, stale
