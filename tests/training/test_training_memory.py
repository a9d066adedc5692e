"""Peak memory by formula, from a module, and fitted to runs."""

import sys
import warnings

import numpy as np
import polars as pl
import pytest

import gputelemetry as gt
from gputelemetry.training import estimate_memory, estimate_module_memory, fit_memory

ONE_MODEL = pl.DataFrame({"batch_size": [8, 16, 32], "peak_mib": [1800, 2600, 4200]})  # 1000 + 100 a sample


def simulated_runs(count, seed):
    random = np.random.default_rng(seed)
    batch, parameters, activations = (np.round(10 ** random.uniform(*span, count)) for span in ((1, 2), (6, 8), (5, 7)))
    peak = (1500 + (16 * parameters + 5 * batch * activations) / 2**20) * random.lognormal(0, 0.05, count)
    sizes = {"batch_size": batch, "parameters": parameters, "activations": activations}
    return pl.DataFrame({**sizes, "peak_mib": peak, "sm_active": np.tanh(batch * activations / 1e8)})


@pytest.mark.parametrize(
    ("options", "peak_mib"),
    [
        ({}, 1024 + 20 + 100),
        ({"optimizer": "SGD", "activation_bytes": 2, "context_mib": 500}, 500 + 8 + 50),
        ({"method": "horus"}, 100 + 4 + 400),
    ],
)
def test_the_formula(options, peak_mib):
    estimate = estimate_memory(parameters=2**20, activations=2**18, batch_size=100, **options)
    assert (estimate.peak_mib, estimate.request_mib) == (peak_mib, 1.5 * peak_mib + 2048)


@pytest.mark.parametrize("bad", [{"batch_size": 0}, {"parameters": 1.5}, {"activations": "9"}, {"optimizer": "lion"}])
def test_the_formula_refuses_nonsense(bad):
    with pytest.raises(gt.TelemetryError, match=next(iter(bad))):
        estimate_memory(**{"parameters": 9, "activations": 9, "batch_size": 9} | bad)


def test_a_module_of_terabytes_is_estimated_without_allocating_it(torch):
    module = torch.nn.Linear(2**20, 2**20, bias=False, device="meta")
    adam, sgd = (
        estimate_module_memory(module, (2, 2**20), optimizer=name).peak_mib / 2**22 for name in ("adam", "sgd")
    )
    assert (adam, sgd) == pytest.approx((5, 2), rel=1e-3)


def test_only_what_the_backward_pass_needs_is_held(torch):
    def peak_mib(layers, **options):
        module = torch.nn.Sequential(
            *(part for _ in range(layers) for part in (torch.nn.Linear(8, 8), torch.nn.ReLU()))
        )
        return estimate_module_memory(module, (2**20, 8), **options).peak_mib

    # A pair puts out 64 MiB, of which ReLU's half is kept.
    assert peak_mib(9) - peak_mib(8) == pytest.approx(32, abs=0.1)
    assert peak_mib(9, autocast=True) - peak_mib(8, autocast=True) == pytest.approx(16, abs=0.1)


def test_a_language_model_is_estimated_and_left_as_it_was(torch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(100, 16), torch.nn.Linear(16, 100, bias=False)
            self.head.weight, self.positions = self.embed.weight, None
            self.block = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.memory = torch.nn.LSTM(16, 16, batch_first=True)

        def forward(self, tokens):
            self.positions = torch.arange(tokens.shape[1])[:, None]
            return {"logits": self.head(self.memory(self.block(self.embed(tokens) + self.positions))[0])}

    model, state = Model().eval(), torch.get_rng_state()
    estimate = estimate_module_memory(model, {"tokens": torch.zeros(4, 10, dtype=torch.long)})
    assert (estimate.batch_size, estimate.parameters) == (4, sum(weights.numel() for weights in model.parameters()))
    assert model.positions is None and not model.training and model.head.weight.grad is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_module_gives_the_features_of_the_other_estimates(torch):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    estimate = estimate_module_memory(module, (5, 3, 8, 8))
    assert (estimate.parameters, estimate.activations) == (112 + 8, 3 * 4 * 64)
    with pytest.raises(gt.TelemetryError, match="shapes alone"):
        estimate_module_memory(module, (5, 7, 8, 8))


def test_without_torch_the_cure_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(gt.TelemetryError, match=r"extra \[torch\]"):
        estimate_module_memory(object(), (1, 1))


def test_a_fit_to_one_model_warns_and_then_refuses_as_it_leaves_its_runs():
    model = fit_memory(ONE_MODEL.to_pandas())
    with warnings.catch_warnings(action="error"):
        assert model.predict(20).row(0)[:4] == pytest.approx((20, 3000, 2348, 5348))
    with pytest.warns(gt.TelemetryWarning) as caught:
        beyond = model.predict([64, 1000])
    assert beyond["peak_mib"].to_list() == pytest.approx([7400, None]) and beyond["extrapolated"].all()
    assert len(caught) == 2


def test_the_largest_batch_fits_and_the_next_does_not():
    model = fit_memory(ONE_MODEL)
    with pytest.warns(gt.TelemetryWarning, match="extrapolated"):
        largest = model.largest_batch("Tesla T4")
    fits, next_up = model.predict([largest, largest + 1])["request_mib"]
    assert fits <= 15_360 < next_up
    with pytest.warns(gt.TelemetryWarning, match="search stops"):
        assert model.largest_batch(81_920) == 256
    with pytest.raises(gt.TelemetryError, match="no batch fits"):
        model.largest_batch(2048)
    with pytest.raises(gt.TelemetryError, match="does not grow"):
        fit_memory({"batch_size": [8, 16], "peak_mib": [5000, 4000]}).largest_batch(40_960)


def test_a_crash_is_counted_and_remembered():
    runs = pl.concat([ONE_MODEL, pl.DataFrame({"batch_size": 64, "peak_mib": 100, "oom": True})], how="diagonal")
    with pytest.warns(gt.TelemetryWarning, match="1 run set aside: out of memory"):
        model = fit_memory(runs)
    assert model.predict(20)["peak_mib"][0] == pytest.approx(3000)
    with pytest.warns(gt.TelemetryWarning) as caught:
        model.largest_batch(16_384)
    assert "64 ran out of memory" in str(caught[0].message)


@pytest.mark.parametrize("coverage", [0.8, 0.95])
def test_the_margin_and_the_errors_hold_on_new_runs(coverage):
    model, new = fit_memory(simulated_runs(1000, seed=0), coverage=coverage), simulated_runs(4000, seed=1)
    predicted = model.predict(new)
    assert (predicted["request_mib"] >= new["peak_mib"]).mean() == pytest.approx(coverage, abs=0.03)
    assert (predicted["peak_mib"] / new["peak_mib"] - 1).abs().median() == pytest.approx(model.errors["peak_mib"], 0.15)
    assert (predicted["sm_active"] - new["sm_active"]).abs().mean() == pytest.approx(model.errors["sm_active"], 0.15)
    assert model.errors["sm_active"] < 0.05


def test_runs_of_one_model_say_nothing_of_another():
    model = fit_memory(ONE_MODEL.with_columns(parameters=1000, activations=1000))
    assert model.predict(16)["peak_mib"][0] == pytest.approx(2600)
    assert model.predict({"batch_size": 16, "parameters": 2000})["peak_mib"][0] is None


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (ONE_MODEL[[0, 0]], "1 distinct run"),
        (ONE_MODEL.drop("peak_mib"), "no column peak_mib"),
        (ONE_MODEL.with_columns(parameters=5), "no column activations"),
        (ONE_MODEL.with_columns(gpu_util=55), "fraction from 0 to 1"),
    ],
)
def test_runs_that_cannot_be_fitted(runs, message):
    with pytest.raises(gt.TelemetryError, match=message):
        fit_memory(runs)


def test_a_size_of_zero_is_unknown():
    runs = simulated_runs(50, seed=0).with_columns(pl.col("parameters").shift(2, fill_value=0))
    with pytest.warns(gt.TelemetryWarning, match="2 runs set aside"):
        model = fit_memory(runs)
    assert model.predict(runs).select(pl.col("peak_mib", "sm_active").null_count()).row(0) == (2, 2)
