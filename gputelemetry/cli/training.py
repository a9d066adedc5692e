"""Define the commands under `gputelemetry training`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import gputelemetry as gt
from gputelemetry.cli.options import Output, Plot, ReadFlags, check_plot, save_plot, with_option_groups
from gputelemetry.core.errors import quoted

app = Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Decisions for training jobs: epochs, power settings, workers, memory and collocation.",
)

Steps = Annotated[Path, Argument(metavar="STEPS", help="A step log, as gputelemetry.training.record writes it.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Gpu = Annotated[str | None, Option("--gpu", metavar="MIB|NAME", help="A GPU's memory in MiB, or its model.")]
Parameters = Annotated[int | None, Option(metavar="N", help="The model's parameters.")]
Activations = Annotated[int | None, Option(metavar="N", help="Values that its layers put out for one sample.")]


@app.command()
@with_option_groups
def epochs(
    *,
    steps: Steps,
    trace: Annotated[list[Path] | None, Argument(metavar="[TRACE...]", help="Power samples of the same run.")] = None,
    offset: Annotated[float | None, Option(metavar="S", help="How long before the first step the trace began.")] = None,
    as_json: Json = False,
    output: Output = None,
    plot: Plot = None,
    reading: ReadFlags,
) -> None:
    """Show time, stall share and energy per epoch."""
    from gputelemetry.report.export import as_json as table_as_json

    _check_destinations(output, plot)
    table = gt.training.epochs(steps, trace or None, offset_s=offset, **vars(reading))
    _write(table, output)
    if as_json:
        print(table_as_json(table), end="")
    else:
        _show(table.drop("start"))
    save_plot(lambda: gt.training.plot.epochs(table), plot)


@app.command()
def power(
    profile: Annotated[Path, Argument(metavar="PROFILE", help="A table of settings, time_s and power_w.")],
    settings: Annotated[str | None, Option(metavar="A,B,...", help="Which columns are settings.")] = None,
    at: Annotated[list[str] | None, Option(metavar="A=1,B=2", help="Predict this setting. Can be repeated.")] = None,
    among: Annotated[Path | None, Option(metavar="FILE", help="Choose only among this table's settings.")] = None,
    max_power: Annotated[float | None, Option(metavar="W", help="A budget for the mean power.")] = None,
    max_slowdown: Annotated[
        float | None, Option(metavar="SHARE", help="How much longer than the fastest setting will do: 0.05 for 5%.")
    ] = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Predict other power settings from a few, and pick the best for energy and for time."""
    import polars as pl

    check_plot(plot)
    model = gt.training.fit_power(
        profile, settings=[name.strip() for name in settings.split(",")] if settings else None
    )
    predicted = model.predict([_setting(text) for text in at]) if at else None
    offered = model.predict(among) if among else None
    # What is out of range has been warned of once. If all of it is, `best` says so.
    if offered is not None and offered["time_s"].count():
        offered = offered.drop_nulls()
    limits = {"max_power_w": max_power, "max_slowdown": max_slowdown}
    best = {goal: model.best(goal, among=offered, **limits) for goal in ("energy", "time")}
    if as_json:
        _print_json({"best": best, "predictions": [] if predicted is None else predicted.to_dicts()})
    else:
        if predicted is not None:
            _show(predicted)
            print()
        _show(pl.DataFrame([{"least": goal} | row for goal, row in best.items()]))
    save_plot(lambda: gt.training.plot.power(model), plot)


@app.command()
def workers(
    steps: Steps,
    workers: Annotated[int | None, Option(metavar="N", help="The loader's workers, if the log lacks them.")] = None,
    cores: Annotated[int | None, Option(metavar="N", help="The run's CPU cores, if the log lacks them.")] = None,
    sms: Annotated[int | None, Option(metavar="N", help="The GPU's SMs, if the log lacks them.")] = None,
    as_json: Json = False,
) -> None:
    """Say from a step log how many DataLoader workers could hide loading."""
    advice = gt.training.advise_workers(steps, workers=workers, cores=cores, sms=sms)
    print(json.dumps(advice.to_dict(), indent=2) if as_json else advice)


@app.command()
def sweep(
    source: Annotated[
        str,
        Argument(
            metavar="FILE.py:FUNCTION|TABLE",
            help="A function that returns a DataLoader and a step; or a table of workers and throughput.",
        ),
    ],
    counts: Annotated[str | None, Option(metavar="0,2,...", help="The counts of workers to try.")] = None,
    seconds: Annotated[float, Option(metavar="S", help="How long to measure each.")] = 5.0,
    throughput: Annotated[str, Option(metavar="NAME", help="The table's column of rates.")] = "throughput",
    tolerance: Annotated[float, Option(metavar="SHARE", help="How much slower than the best will do.")] = 0.05,
    as_json: Json = False,
    output: Output = None,
    plot: Plot = None,
) -> None:
    """Measure more and more workers, and pick the fewest that do about as well as any."""
    from gputelemetry.training.user_code import find_function

    _check_destinations(output, plot)
    if Path(source).is_file() or ":" not in source:
        result = gt.training.choose_workers(source, throughput=throughput, tolerance=tolerance)
    else:
        to_try = None if counts is None else _whole_numbers(counts, "--counts")
        with redirect_stdout(sys.stderr):  # whatever the user's code prints is not our result
            made = find_function(source)()
            loader, step = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
            result = gt.training.sweep_workers(loader, step, counts=to_try, seconds=seconds, tolerance=tolerance)
    _write(result.trials, output)
    if as_json:
        _print_json({"workers": result.workers, "trials": result.trials.to_dicts()})
    else:
        _show(result.trials)
        print(f"\n{result}")
    save_plot(lambda: gt.training.plot.workers(result), plot)


@app.command()
def memory(
    batch_size: Annotated[int, Option(metavar="N", help="Samples in a step, on one GPU.")],
    parameters: Parameters = None,
    activations: Activations = None,
    module: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="Instead, a function that builds a PyTorch module.")
    ] = None,
    shape: Annotated[str | None, Option(metavar="3,224,224", help="The shape of one sample, for --module.")] = None,
    dtype: Annotated[str, Option(metavar="NAME", help="The type of a sample, such as int64 for tokens.")] = "float32",
    optimizer: Annotated[str, Option(metavar="NAME", help="sgd, momentum, adagrad, rmsprop, adam or adamw.")] = "adam",
    autocast: Annotated[bool, Option("--autocast", help="Train in 16-bit mixed precision.")] = False,
    context_mib: Annotated[float, Option(metavar="MIB", help="What a process takes before any tensor.")] = 1024,
    method: Annotated[str, Option(metavar="NAME", help="The formula: default, or horus.")] = "default",
    as_json: Json = False,
) -> None:
    """Estimate peak memory before any run, by formula or from a PyTorch module."""
    common: dict[str, Any] = {"optimizer": optimizer, "context_mib": context_mib}
    if module and shape and parameters is None and activations is None and method == "default":
        from gputelemetry.training.user_code import module_and_batch

        with redirect_stdout(sys.stderr):
            built, batch = module_and_batch(module, [batch_size, *_whole_numbers(shape, "--shape")], dtype)
            estimate = gt.training.estimate_module_memory(built, batch, autocast=autocast, **common)
    elif parameters is not None and activations is not None and not module and not shape:
        sizes = {"parameters": parameters, "activations": activations, "batch_size": batch_size}
        common |= {"activation_bytes": 2 if autocast else 4, "method": method, **sizes}
        estimate = gt.training.estimate_memory(**common)
    else:
        cure = "Give --parameters and --activations for the formula, or else --module and --shape."
        raise gt.TelemetryError("the options do not describe one model.", cure)
    print(json.dumps(estimate.to_dict(), indent=2) if as_json else estimate)


@app.command()
def fit_memory(
    runs: Annotated[Path, Argument(metavar="RUNS", help="A table of batch_size and peak_mib.")],
    batch_size: Annotated[list[int] | None, Option(metavar="N", help="Estimate this batch. Can be repeated.")] = None,
    gpu: Gpu = None,
    parameters: Parameters = None,
    activations: Activations = None,
    settings: Annotated[
        str | None, Option(metavar="A,B,...", help="More columns to fit. By default, those that the peak depends on.")
    ] = None,
    at: Annotated[
        str | None, Option(metavar="A=1,B=2", help="The settings to estimate at, as in seq_len=1024.")
    ] = None,
    coverage: Annotated[float, Option(metavar="SHARE", help="Share of runs that the margin should cover.")] = 0.95,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Estimate peak memory and utilization from your own runs, and the largest batch that fits a GPU."""
    check_plot(plot)
    model, capacity = gt.training.fit_memory(runs, coverage=coverage, settings=settings), _capacity(gpu)
    sizes = {"parameters": parameters, "activations": activations, "batch_size": batch_size or None}
    asked: dict[str, Any] = {name: n for name, n in sizes.items() if n is not None} | (_setting(at) if at else {})
    predicted = model.predict(asked) if "batch_size" in asked or (at and capacity is None) else None
    largest = None if capacity is None else model.largest_batch(capacity, settings=asked)
    if as_json:
        rows = [] if predicted is None else predicted.to_dicts()
        _print_json({"errors": model.errors, "predictions": rows, "largest_batch": largest})
    else:
        print(model)
        if predicted is not None:
            _show(predicted)
        if largest is not None:
            print(f"The largest batch that fits with its margin is {largest:,}.")
    save_plot(lambda: gt.training.plot.memory(model, gpu=capacity), plot)


@app.command()
@with_option_groups
def collocate(
    *,
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="A trace for each job; or a job table or store.")],
    gpu: Gpu = None,
    margin_mib: Annotated[float, Option(metavar="MIB", help="What must stay free beside two peaks.")] = 2048,
    max_activity: Annotated[float, Option(metavar="SUM", help="The most that two activities may add up to.")] = 1.0,
    all_pairs: Annotated[bool, Option("--all-pairs", help="List every pair with its verdict, not the plan.")] = False,
    as_json: Json = False,
    output: Output = None,
    plot: Plot = None,
    reading: ReadFlags,
) -> None:
    """Screen jobs for pairs that could share a GPU. It is not a forecast."""
    _check_destinations(output, plot)
    screen = gt.training.collocate(
        paths, gpu=_capacity(gpu), margin_mib=margin_mib, max_activity=max_activity, **vars(reading)
    )
    pairs = screen.pairs if all_pairs else screen.plan
    _write(pairs, output)
    if as_json:
        _print_json({"summary": str(screen), "gpu_hours_saved": screen.gpu_hours_saved, "pairs": pairs.to_dicts()})
    else:
        if pairs.height and not output:
            _show(pairs)
            print()
        print(screen)
    save_plot(lambda: gt.training.plot.collocation(screen), plot)


def _setting(text: str) -> dict[str, str]:
    parts = [part.partition("=") for part in text.split(",")]
    if not all(name.strip() and equals for name, equals, _ in parts):
        raise gt.TelemetryError(f"--at is {quoted(text)}.", "Write it as power_limit=200, or gpu_mhz=900,cores=4.")
    return {name.strip(): value for name, _, value in parts}


def _whole_numbers(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError as error:
        raise gt.TelemetryError(f"{option} is {quoted(text)}.", "Give whole numbers with commas between.") from error


def _capacity(gpu: str | None) -> float | str | None:
    try:
        return None if gpu is None else float(gpu)
    except ValueError:
        return gpu


def _check_destinations(output: Path | None, plot: Path | None) -> None:
    from gputelemetry.report.export import check_destination

    if output:
        check_destination(output)
    check_plot(plot)


def _write(table: Any, output: Path | None) -> None:
    from gputelemetry.report.export import write_table

    if output:
        write_table(table, output)


def _show(table: Any) -> None:
    import polars as pl

    from gputelemetry.report.terminal import print_table

    def rounded(column: pl.Series) -> pl.Series:
        values = column.round(0).zip_with(column >= 1000, column.round_sig_figs(4))
        return values.cast(pl.Int64) if (values % 1 == 0).all() else values

    print_table(table.with_columns(rounded(column) for column in table if column.dtype.is_float()))


def _print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))
