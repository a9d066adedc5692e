"""Write the same samples as each tool would have. Each writer takes the samples and a folder, and returns the path."""

import json

import polars as pl

import gputelemetry as gt
from gputelemetry.simulate import Machine

PIPES = {f"{pipe}_active": pipe.upper() for pipe in ("fp64", "fp32", "fp16", "tensor")}
# Our column: its DCGM name up to 4.5, its name since, its LDMS tag, and how many of their units ours is.
DCGM = {
    "gpu_util": ("DEV_GPU_UTIL", "DEV_GPU_UTIL_RATIO", "gpu_utilization", 100),
    "sm_active": ("PROF_SM_ACTIVE", "PROF_SM_UTIL_RATIO", "sm_active", 1),
    "dram_active": ("PROF_DRAM_ACTIVE", "PROF_DRAM_UTIL_RATIO", "dram_active", 1),
    **{name: (f"PROF_PIPE_{pipe}_ACTIVE", f"PROF_{pipe}_UTIL_RATIO", name, 1) for name, pipe in PIPES.items()},
    "hbm_used_mib": ("DEV_FB_USED", "DEV_FB_USED", "fb_used", 1),
    "hbm_total_mib": ("DEV_FB_TOTAL", "DEV_FB_TOTAL", "fb_total", 1),
    "power_w": ("DEV_POWER_USAGE", "DEV_BOARD_POWER_WATTS", "power_usage", 1),
    "energy_j": ("DEV_TOTAL_ENERGY_CONSUMPTION", "DEV_TOTAL_ENERGY_CONSUMPTION", "total_energy_consumption", 1000),
    "gpu_temp_c": ("DEV_GPU_TEMP", "DEV_GPU_TEMP_CELSIUS", "gpu_temp", 1),
}
SMI = {
    "gpu_util": ("utilization.gpu", "%", 100),
    "hbm_used_mib": ("memory.used", "MiB", 1),
    "hbm_total_mib": ("memory.total", "MiB", 1),
    "power_w": ("power.draw", "W", 1),
    "gpu_temp_c": ("temperature.gpu", "", 1),
}
DMON = {
    "power_w": ("pwr", 1),
    "gpu_temp_c": ("gtemp", 1),
    "gpu_util": ("sm", 100),
    "hbm_used_mib": ("fb", 1),
    "sm_active": ("smutil", 100),
    "dram_active": ("dram", 100),
    "tensor_active": ("mmaact", 100),
    **{f"{pipe}_active": (pipe, 100) for pipe in ("fp64", "fp32", "fp16")},
}
SECONDS = pl.col("time").dt.epoch("s")


def simulated_samples(**arguments):
    """A simulated machine, rounded to what the coarsest format holds: whole seconds, percent and watts."""
    machine = Machine(**arguments)
    fractions = [name for name in DCGM if name.endswith(("_util", "_active"))]
    samples = gt.read(machine.frames()).select(
        pl.col("time").dt.round("1s"),
        "node",
        "gpu",
        pl.col(fractions).cast(pl.Float64).round(2),
        pl.col(DCGM.keys() - set(fractions)).cast(pl.Float64).round(0),
    )
    # Where a missing value is a missing line, a row of nothing but nulls cannot be written.
    return machine, samples.filter(pl.any_horizontal(pl.col(*DMON).is_not_null())).sort("time", "node", "gpu")


def _tagged(samples, prefix=""):
    return samples.with_columns(
        (pl.col(name) * factor).round(6).alias(prefix + tag) for name, (*_, tag, factor) in DCGM.items()
    ), [prefix + tag for *_, tag, _ in DCGM.values()]


def _saved(folder, name, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def ldms(samples, folder):
    rows, tags = _tagged(samples)
    rows = rows.select(
        pl.format("{}.000000", SECONDS).alias("Time"),
        pl.lit(0).alias("Time_usec"),
        pl.col("node").alias("ProducerName"),
        pl.col("gpu").alias("gpu_id"),
        pl.col(tags).fill_null(2**47),
    )
    return _saved(folder, "dcgm", "#" + rows.write_csv())


def kafka(samples, folder):
    rows, tags = _tagged(samples)
    return _saved(folder, "dcgm", rows.select(*tags, timestamp=SECONDS, producer="node", gpu_id="gpu").write_ndjson())


def nersc(samples, folder):
    rows, tags = _tagged(samples, "nersc_ldms_dcgm_")
    return _saved(
        folder, "rows", rows.select(*tags, timestamp=SECONDS * 1000, hostname="node", gpu_id="gpu").write_json()
    )


def _per_node(samples, folder, text_of):
    for (node,), rows in samples.group_by("node"):
        _saved(folder, f"{node}.log", text_of(rows))
    return folder


def _whole(name, factor):
    return (pl.col(name) * factor).round().cast(pl.Int64).cast(pl.String)


def nvidia_smi(samples, folder):
    def text(rows):
        header = ["timestamp", "index", *(f"{name} [{unit}]" if unit else name for name, unit, _ in SMI.values())]
        cells = [
            (_whole(ours, factor) + f" {unit}".rstrip()).fill_null("[N/A]") for ours, (_, unit, factor) in SMI.items()
        ]
        line = pl.concat_str(pl.col("time").dt.strftime("%Y/%m/%d %H:%M:%S%.3f"), "gpu", *cells, separator=", ")
        return "\n".join([", ".join(header), *rows.select(line).to_series(), ""])

    return _per_node(samples, folder, text)


def smi_dmon(samples, folder):
    def text(rows):
        header = "#Date       Time        gpu" + "".join(f"{name:>8}" for name, _ in DMON.values())
        units = "#YYYYMMDD   HH:MM:SS    Idx" + "       %" * len(DMON)
        cells = [_whole(ours, factor).fill_null("-").str.pad_start(7) for ours, (_, factor) in DMON.items()]
        line = pl.concat_str(
            pl.col("time").dt.strftime(" %Y%m%d   %H:%M:%S    "), "gpu", *cells, pl.lit(""), separator=" "
        )
        return "\n".join([header, units, *rows.select(line).to_series(), ""])

    return _per_node(samples, folder, text)


def dcgmi(samples, folder):
    def text(rows):
        rows, tags = _tagged(rows)
        cells = [pl.col(tag).cast(pl.String).fill_null("N/A") for tag in tags]
        header = "#Entity GPUTL SMACT DRAMA FP64A FP32A FP16A TENSO FBUSD FBTTL POWER TOTEC TMPTR\nID"
        return "\n".join(
            [header, *rows.select(pl.concat_str(pl.lit("GPU"), "gpu", *cells, separator="  ")).to_series(), ""]
        )

    return _per_node(samples, folder, text)


def points(samples, naming=0):
    """A row for each reading, under DCGM's old names (0), its new ones (1) or the exporter's legacy ones (2)."""
    names = {ours: f"DCGM_FI_{names[naming]}" for ours, names in DCGM.items()}
    if naming == 2:
        names = {
            ours: f"dcgm_{tag}" if old[0] == "D" else f"dcgm_fi_{old.lower()}"
            for ours, (old, _, tag, _) in DCGM.items()
        }
    wide = samples.select(
        "node", "gpu", SECONDS, *((pl.col(ours) * DCGM[ours][3]).round(6).alias(names[ours]) for ours in DCGM)
    )
    readings = wide.unpivot(index=["node", "gpu", "time"], variable_name="metric").drop_nulls()
    host = "hostname" if naming == 1 else "Hostname"
    return readings.with_columns(series=pl.format(f'{{}}{{{{gpu="{{}}",{host}="{{}}"}}}}', "metric", "gpu", "node"))


def open_metrics(samples, folder, naming=0):
    lines = (
        points(samples, naming)
        .sort("metric", "node", "gpu", "time")
        .select(pl.format("{} {} {}", "series", "value", "time"))
    )
    return _saved(folder, "metrics.txt", "\n".join([*lines.to_series(), "# EOF", ""]))


def scrapes(samples, folder):
    lines = (
        points(samples, 2).sort("time", "node", "metric").select(pl.format("{} {} {}000", "series", "value", "time"))
    )
    return _saved(folder, "scrapes", "\n".join(["# HELP dcgm_gpu_temp GPU temperature.", *lines.to_series(), ""]))


def _series(samples, naming):
    for metric, node, gpu, times, values in (
        points(samples, naming).group_by("metric", "node", "gpu", maintain_order=True).agg("time", "value").iter_rows()
    ):
        yield (
            {"__name__": metric, "gpu": str(gpu), "instance": f"{node}.example.org:9400", "job": "dcgm"},
            times,
            values,
        )


def api_json(samples, folder):
    result = [
        {"metric": labels, "values": [[time, str(value)] for time, value in zip(times, values, strict=True)]}
        for labels, times, values in _series(samples, 1)
    ]
    return _saved(
        folder, "answer", json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})
    )


def victoria(samples, folder):
    lines = (
        json.dumps({"metric": labels, "values": values, "timestamps": [1000 * time for time in times]}) + "\n"
        for labels, times, values in _series(samples, 0)
    )
    return _saved(folder, "export", "".join(lines))


def long_csv(samples, folder):
    rows = points(samples).select("value", timestamp="time", metric_name="metric", gpu_id="gpu", Hostname="node")
    return _saved(folder, "long", rows.write_csv())


def grafana(samples, folder):
    wide = points(samples).pivot("series", index="time", values="value").sort("time")
    wide = wide.select(pl.from_epoch("time").dt.strftime("%Y-%m-%d %H:%M:%S").alias("Time"), pl.exclude("time"))
    return _saved(folder, "panel", wide.write_csv())


WRITERS = {
    writer.__name__: (writer, columns)
    for columns, writers in (
        (DCGM, (ldms, kafka, nersc, open_metrics, scrapes, api_json, victoria, long_csv, grafana)),
        (SMI, (nvidia_smi,)),
        (DMON, (smi_dmon,)),
    )
    for writer in writers
}
