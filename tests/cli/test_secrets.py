"""No message repeats the login of an address, wherever that was put. None of these commands reaches a server."""

import pickle
import traceback
from pathlib import Path

import pytest
from helpers import SAMPLE, run

import gputelemetry as gt

ADDRESSES = [
    "http://ada:SEKRET99@monitor:9090",
    "HTTPS://ada:a/SEKRET99@x@monitor/api",
    f"https://ada:SEKRET99{'x' * 80}@monitor",
    "https://SEKRET99@monitor",
    "https://monitor/api?token=SEKRET99",
    "ada:SEKRET99@monitor:9090",
]
TRACE = SAMPLE / "one_job.csv"
COMMANDS = [
    "{}",
    "ingest {} --store s",
    "inspect {}",
    "classify {}",
    "classify TRACE --jobs {}",
    "classify TRACE --site {}",
    "classify TRACE --tz {}",
    "classify TRACE --attempt {}",
    "classify TRACE --html {}",
    "characterize {}",
    "characterize TRACE {}",
    "report {}",
    "gpus s -o {}",
    "sql {} select",
    "training power {}",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_misplaced_address_is_refused_without_its_secret(command, tmp_path):
    for address in ADDRESSES:
        result = run(*({"{}": address, "TRACE": TRACE}.get(word, word) for word in command.split()), cwd=tmp_path)
        assert result.returncode == 2
        assert "SEKRET" not in result.stdout + result.stderr
        assert not list(tmp_path.iterdir())


def test_an_address_does_not_become_a_folder(tmp_path):
    result = run("ingest", TRACE, "--store", "http://ada:a SEKRET99@monitor", cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert result.stderr == (
        "error: an address, http://..., was given where a path belongs.\n"
        "Name a file or a folder. A Prometheus goes after --prometheus, or in gt.Prometheus.\n"
    )


@pytest.mark.parametrize("address", ADDRESSES)
def test_the_library_keeps_it_out_of_its_errors_too(address):
    calls = [
        lambda: gt.read(address),
        lambda: gt.read([Path(address)]),
        lambda: gt.study(address),
        lambda: gt.Prometheus([address]),
        lambda: gt.classify(TRACE, attempt=address),
        lambda: gt.classify(TRACE, tz=address),
        lambda: gt.classify(TRACE, site=address),
        lambda: gt.Store(address),
    ]
    for call in calls:
        with pytest.raises(gt.TelemetryError) as raised:
            call()
        assert b"SEKRET" not in pickle.dumps(raised.value)
        # Dask pickles the errors behind ours too, even those that `from None` hides.
        error = raised.value
        while error is not None:
            assert "SEKRET" not in "".join(traceback.format_exception(error))
            error = error.__context__


def test_an_error_that_the_caller_is_handling_is_left_alone():
    try:
        raise ValueError(ADDRESSES[0])
    except ValueError as own:
        with pytest.raises(gt.TelemetryError):
            gt.read(ADDRESSES[0])
        left = own.args
    assert left == (ADDRESSES[0],)


@pytest.mark.parametrize("name", ["ada@example.org.csv", "run:1/70@2026-03-01.csv", "2026-03-01T10:00@n1.csv"])
def test_a_path_with_an_at_sign_is_named_whole(name):
    with pytest.raises(gt.TelemetryError) as raised:
        gt.read(name)
    assert str(raised.value).startswith(f"{name}: no such file")
