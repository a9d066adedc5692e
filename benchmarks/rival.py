"""Run DuckDB's side of the race, and write the simulated dumps that both sides read.

The dumps are made here and not by `Machine`, because they need any interval and any number of GPUs on a node, and
must be clean enough for DuckDB's statement to be right.
"""

from pathlib import Path

import duckdb
from shapes import Shape

START = 1_740_787_200
_STATEMENT = Path(__file__).with_name("job_table.sql").read_text()
_FLOATS = ("sm_active", "power_usage", "fp16_active", "fp32_active", "fp64_active", "tensor_active", "dram_active")


def _connect() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect()
    connection.sql("set enable_progress_bar = false")
    return connection


_RACER = _connect()  # on import, which is outside the clock


def write_inputs(folder: Path, shape: Shape, sweeps: int) -> None:
    """Write `dumps/` and `sacct.txt`, and for DuckDB the same jobs ready-made in `allocations.parquet`."""
    nodes, gpus, interval = shape.nodes, shape.gpus_per_node, shape.interval_s
    db, end = _connect(), START + sweeps * interval
    db.sql(f"""
    create macro noise(a, b) as (hash(a, b, {shape.seed}) % 1000003) / 1000003;
    create table allocations as
      with groups as (
        select n, if(n < {nodes // 3}, n, if(n < {2 * nodes // 3}, n // 2 * 2, n // 16 * 16)) g
        from range({nodes}) r(n)),
      spans as (select *, ({shape.job_s} * (0.15 + 1.7 * noise(g, 0)))::bigint span from groups)
      select g * 100000 + k + 1 job_id, n node, ({START} + k * span + 7) * 1000 start_t,
        least({START} + (k + 1) * span - 20, {end}) * 1000 end_t
      from spans, range({sweeps * interval * 7 // shape.job_s + 1}) r(k) where {START} + k * span + 200 < {end};
    copy allocations to '{folder}/allocations.parquet';
    copy (
      select job_id JobID, 'user' || job_id % 97 "User", 'COMPLETED' State,
        min(start_t) // 1000 "Start", min(end_t) // 1000 "End",
        string_agg(format('nid{{:06}}', node)) NodeList, 'gres/gpu=' || {gpus} * count(*) AllocTRES
      from allocations group by job_id) to '{folder}/sacct.txt' (delimiter '|', quote '')""")
    (folder / "dumps").mkdir()
    per_file = shape.roll_over_s // interval
    for first in range(0, sweeps, per_file):
        rows = _rows(shape, first, min(first + per_file, sweeps))
        db.sql(f"copy ({rows}) to '{folder}/dumps/dcgm.{START + first * interval}' (format csv, quote '')")


def _rows(shape: Shape, first_sweep: int, end_sweep: int) -> str:
    """Select some sweeps. `due` counts intervals from a sweep's tick, and a slow sampler skips the tick at 1."""
    nodes, gpus, interval = shape.nodes, shape.gpus_per_node, shape.interval_s
    return f"""
    with grid as (
      select i, i // {nodes * gpus} tick, i // {gpus} % {nodes} n, i % {gpus} g,
        fmod({int(shape.drift > 0)} * noise(n, 13) - tick, 1 + {shape.drift} * noise(n, 14)) due
      from range({first_sweep * nodes * gpus}, {end_sweep * nodes * gpus}) r(i)),
    load as (
      select *, (tick + due + {shape.jitter} * noise(tick, n)) * {interval} s, {START * 10**6} + (s * 1e6)::bigint us,
        (noise(n, tick // 30) > 0.2)::int * (0.1 + 0.9 * noise(n, tick // 700)) * (0.8 + 0.2 * noise(i, 1)) u
      from grid)
    select format('{{}}.{{:06}}', us // 1000000, us % 1000000) "#Time", us % 1000000 Time_usec,
      format('nid{{:06}}', n) ProducerName, 0 job_id, g gpu_id, (u * 100)::int gpu_utilization,
      if(noise(i, 2) < 0.001, 140737488355328, round(u * 0.8, 6)) sm_active, 0 fp16_active,
      round(u * 0.2 * noise(i, 3), 6) fp32_active, round(u * 0.6 * noise(n, 4), 6) fp64_active,
      round(u * 0.5 * (n % 3 = 0)::int, 6) tensor_active, round(u * 0.7 * noise(n, 5), 6) dram_active,
      (39000 * noise(n, tick // 700))::int fb_used, round(55 + 300 * u + noise(i, 12), 3) power_usage,
      (1e11 * (1 + noise(n, g)) + (s + {0.05 * interval} * noise(i, 6)) * 2e5)::bigint total_energy_consumption,
      (30 + 30 * u)::int gpu_temp,
      (u * 1e9 * noise(i, 7))::bigint nvlink_tx_bytes, (u * 1e9 * noise(i, 8))::bigint nvlink_rx_bytes,
      (3e5 + u * 1e8 * noise(i, 9))::bigint pcie_tx_bytes, (3e5 + u * 1e8 * noise(i, 10))::bigint pcie_rx_bytes
    from load where due < 1 and noise(i, 11) > {shape.loss}"""


def from_dumps(folder: Path) -> None:
    """Copy the dumps to Parquet, without checking or sorting them, and make the job table from that."""
    _RACER.sql(f"""
    set preserve_insertion_order = false;
    copy (
      select ("#Time" * 1000)::bigint t, ProducerName[4:]::smallint node, gpu_id::tinyint gpu,
        (gpu_utilization / 100)::float gpu_util, if(sm_active < 2, sm_active, null)::float sm_active,
        columns('^(fp..|tensor|dram)_active')::float, fb_used::int hbm_used_mib, power_usage::float power_w,
        total_energy_consumption / 1000 energy_j, gpu_temp::smallint gpu_temp_c, columns('(.*_bytes)') as '\\1_s'
      from read_csv('{folder}/dumps/*', comment='', header=true, types={dict.fromkeys(_FLOATS, "double")}))
    to '{folder}/samples.parquet' (compression zstd)""")
    from_samples(folder)


def from_samples(folder: Path) -> None:
    _RACER.sql(f"""
    set preserve_insertion_order = false;
    create view samples as from '{folder}/samples.parquet';
    create view allocations as from '{folder}/allocations.parquet';
    copy (\n{_STATEMENT}\n) to '{folder}/rival.parquet'""")
