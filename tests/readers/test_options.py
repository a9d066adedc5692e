"""The reading options look like each function's own keywords."""

import inspect

import pytest

import gputelemetry as gt

FUNCTIONS = [gt.read, gt.classify, gt.characterize, gt.ingest, gt.training.epochs, gt.training.collocate]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_help_describes_every_argument_in_order(function):
    names = list(inspect.signature(function).parameters)
    described = [line.strip().partition(":")[0] for line in function.__doc__.splitlines()]
    assert {"tz", "interval", "gpus", "columns"} < set(names)
    assert [name for name in described if name in names] == names


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_misspelt_keyword_is_a_type_error(function):
    arguments = ["a", "b"] if function is gt.ingest else ["a"]
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) got an unexpected keyword argument 'intervall'"):
        function(*arguments, intervall=1)


def test_warnings_point_at_the_caller(tmp_path):
    (log := tmp_path / "log.csv").write_text("utilization.gpu [%],mystery\n10,1\n20,2\n")
    with pytest.warns(gt.TelemetryWarning) as caught:
        gt.read(log, interval=2, gpus=1)
    assert {warning.filename for warning in caught} == {__file__}
