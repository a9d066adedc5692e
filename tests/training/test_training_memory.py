"""Peak memory by formula, from a module, and fitted to runs."""

import sys
import warnings
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest

import gputelemetry as gt
from gputelemetry.training import estimate_memory, estimate_module_memory, fit_memory
from gputelemetry.training.memory import module_margin_mib

ONE_MODEL = pl.DataFrame({"batch_size": [8, 16, 32], "peak_mib": [1800, 2600, 4200]})  # 1000 + 100 a sample

SEQUENCES = pl.DataFrame(
    {"batch_size": [4, 8, 4, 8], "seq_len": [512, 512, 2048, 2048], "peak_mib": [6000, 9000, 15_000, 27_000]}
)


def simulated_runs(count, seed):
    random = np.random.default_rng(seed)
    batch, parameters, activations = (np.round(10 ** random.uniform(*span, count)) for span in ((1, 2), (6, 8), (5, 7)))
    peak = (1500 + (16 * parameters + 5 * batch * activations) / 2**20) * random.lognormal(0, 0.05, count)
    sizes = {"batch_size": batch, "parameters": parameters, "activations": activations}
    return pl.DataFrame({**sizes, "peak_mib": peak, "sm_active": np.tanh(batch * activations / 1e8)})


def parts_of(estimate):
    names = ("weights", "gradients", "optimizer", "activations", "context")
    assert all(f"\n  {name} " in str(estimate) for name in names)
    return [estimate.to_dict()[f"{name}_mib"] for name in names]


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, [4, 4, 12, 100, 1024]),
        ({"optimizer": "SGD", "activation_bytes": 2, "context_mib": 500}, [4, 4, 0, 50, 500]),
        ({"method": "horus"}, [4, 400, 0, 100, 0]),
    ],
)
def test_the_formula(options, parts):
    peak_mib = sum(parts)
    estimate = estimate_memory(parameters=2**20, activations=2**18, batch_size=100, **options)
    assert (estimate.peak_mib, estimate.request_mib) == (peak_mib, 1.5 * peak_mib + 2048)
    assert parts_of(estimate) == parts


@pytest.mark.parametrize("bad", [{"batch_size": 0}, {"parameters": 1.5}, {"activations": "9"}, {"optimizer": "lion"}])
def test_the_formula_refuses_nonsense(bad):
    with pytest.raises(gt.TelemetryError, match=next(iter(bad))):
        estimate_memory(**{"parameters": 9, "activations": 9, "batch_size": 9} | bad)


def test_a_modules_margin_covers_a_small_model_and_lets_a_large_one_fit():
    """Real runs took 12.2 GiB where 9.7 were estimated, and fitted an H100 of 81,559 MiB where 74,662 were."""
    assert module_margin_mib(9.7 * 1024, 0) > (12.2 - 9.7) * 1024
    assert 74_662 + module_margin_mib(74_662, 0) < 81_559


def test_convolutions_get_a_margin_for_their_workspaces(torch):
    convolution, linear = torch.nn.Conv1d(64, 64, 1), torch.nn.Linear(1024, 1024)
    for layers, share in (([linear], 0), ([convolution, linear], 0.5), ([convolution, torch.nn.MaxPool1d(1)], 1)):
        estimate = estimate_module_memory(torch.nn.Sequential(*layers), (4096, 64, 1024))
        workspaces_mib = 0.5 * share * estimate.activations_mib
        assert estimate.margin_mib == pytest.approx(3072 + 0.05 * estimate.peak_mib + workspaces_mib)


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


def test_the_parts_of_a_modules_estimate(torch):
    frozen = torch.nn.Linear(1024, 2048, bias=False, device="meta").requires_grad_(False)
    module = torch.nn.Sequential(frozen, torch.nn.Linear(2048, 512, bias=False, device="meta"))
    small, large = (estimate_module_memory(module, (batch_size, 1024)) for batch_size in (1, 2**14))
    assert parts_of(small) == pytest.approx([12, 4, 12, 0, 1024], abs=0.1)
    assert parts_of(large)[:3] == [12, 4, 8] and large.activations_mib > 64 + 128
    assert sum(parts_of(large)) == large.peak_mib


@pytest.fixture
def kept_mib(torch):
    """Measure what one more call of a function keeps for the backward pass."""

    class Repeated(torch.nn.Module):
        def __init__(self, function, times):
            super().__init__()
            self.function, self.times, self.weight = function, times, torch.nn.Parameter(torch.ones(()))

        def forward(self, values):
            values = values * self.weight
            for _ in range(self.times):
                values = self.function(values)
            return values

    def measure(function, shape, dtype="float32", **options):
        batch = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        two, three = (estimate_module_memory(Repeated(function, n), batch, **options).peak_mib for n in (2, 3))
        return three - two

    return measure


def test_attention_is_fused_where_cuda_fuses_it(torch, kept_mib):
    mask = torch.empty(1, 1, 1, 4096, dtype=torch.bool)

    def keeps_scores(width=64, dtype="float32", shared=1, **options):
        def attend(x):
            return torch.nn.functional.scaled_dot_product_attention(x, x[:, ::shared], x[:, ::shared], **options)

        return kept_mib(attend, (1, 4, 4096, width), dtype) > 100  # the scores take 256 MiB, and the output 4

    assert not keeps_scores(dropout_p=0.1, is_causal=True)
    assert not keeps_scores(dropout_p=0.1, attn_mask=mask)
    assert not keeps_scores(dtype="bfloat16", width=62)
    assert not keeps_scores(dtype="bfloat16", shared=2, enable_gqa=True)
    assert keeps_scores(width=62) and keeps_scores(dtype="float64") and keeps_scores(shared=2, enable_gqa=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert keeps_scores()


def test_attention_dropout_costs_nothing_in_pytorchs_own_layers(torch):
    def peak_mib(dropout):
        layer = torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
        layer.self_attn.dropout = dropout
        return estimate_module_memory(layer, (8, 1024, 64), autocast=True, context_mib=0).peak_mib

    assert peak_mib(0.1) == peak_mib(0) < 64  # the scores would take 128 MiB


def test_autocast_keeps_what_it_does_on_cuda(torch, kept_mib):
    shape = (1024, 1024)
    assert kept_mib(lambda x: x.softmax(-1).bfloat16(), shape, "bfloat16", autocast=True) == 4
    assert kept_mib(lambda x: x.softmax(-1, torch.bfloat16), shape, "bfloat16", autocast=True) == 2

    def recomputed(x):
        return torch.utils.checkpoint.checkpoint(lambda y: y.softmax(-1).bfloat16(), x, use_reentrant=False)

    assert kept_mib(recomputed, shape, "bfloat16", autocast=True) == 2


def test_real_tensors_keep_their_own_kernels(torch):
    from gputelemetry.training.cuda_kernels import cuda_kernels

    x, results = torch.rand(1, 2, 8, 8, dtype=torch.bfloat16), []
    for kernels in (nullcontext, cuda_kernels, nullcontext):
        with kernels(), torch.autocast("cpu"):
            results.append(torch.nn.functional.scaled_dot_product_attention(x, x, x).softmax(-1))
    assert all(result.dtype == torch.bfloat16 and result.equal(results[0]) for result in results)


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
        (ONE_MODEL.with_columns(oom=True), "0 distinct runs"),
        (ONE_MODEL.drop("peak_mib"), "no column peak_mib"),
        (ONE_MODEL.with_columns(parameters=5), "no column activations"),
        (ONE_MODEL.with_columns(gpu_util=55), "fraction from 0 to 1"),
    ],
)
def test_runs_that_cannot_be_fitted(runs, message):
    with pytest.raises(gt.TelemetryError, match=message):
        fit_memory(runs)


def test_a_column_that_the_peak_depends_on_is_fitted():
    with warnings.catch_warnings(action="error"):
        model = fit_memory(SEQUENCES.with_columns(run=pl.Series(range(4)), seed=7, time_s=pl.col("peak_mib") / 9))
        inside = model.predict({"batch_size": 8, "Seq Len": [512, 1024]})
    assert inside["peak_mib"].to_list() == pytest.approx([9000, 15_000], 1e-3) and not inside["extrapolated"].any()
    assert str(model).startswith("Fitted to 4 runs, with seq_len.")
    with pytest.warns(gt.TelemetryWarning, match="seq_len 512 to 2,048"):
        beyond = model.predict({"batch_size": 8, "seq_len": [8192, 10**5]})
    assert beyond["peak_mib"].to_list() == [pytest.approx(99_000, 1e-3), None] and beyond["extrapolated"].all()
    assert beyond["request_mib"][0] > 3000 + 24_000 * 4**2  # even if it grows with the square from here on
    assert [model.largest_batch(16_384, settings={"seq_len": n}) for n in (512, 2048)] == [13, 3]
    with pytest.raises(gt.TelemetryError, match="no column seq_len"):
        model.predict(8)


@pytest.mark.parametrize(
    "truth",
    [
        lambda batch, a, b: 1500 + batch * a**2 / 50,  # an image's side
        lambda batch, a, b: 1500 + 90 * a + 4 * batch * a,  # layers
        lambda batch, a, b: 1500 + 5 * batch * a / b,  # a sequence, split over GPUs
    ],
)
def test_settings_are_found_with_their_powers(truth):
    grid = [(batch, a, b) for batch in (8, 32) for a in (32, 64, 128) for b in (1, 4)]
    runs = pl.DataFrame([(*run, truth(*run)) for run in grid], ["batch_size", "a", "b", "peak_mib"], orient="row")
    predicted = fit_memory(runs).predict({"batch_size": 20, "a": 100, "b": 4})
    assert predicted.select("peak_mib", "extrapolated").row(0) == (pytest.approx(truth(20, 100, 4), 1e-3), False)


def test_a_run_that_is_large_in_every_way_at_once_is_extrapolated():
    runs = SEQUENCES[:3]
    for name, table in (("seq_len", runs), ("activations", runs.rename({"seq_len": "activations"}))):
        model = fit_memory(table.with_columns(**{"parameters": 9} if name == "activations" else {}))
        assert model.predict({"batch_size": [4, 8], name: 2048})["extrapolated"].to_list() == [False, True]


def test_runs_that_differ_by_a_label_are_not_merged():
    runs = SEQUENCES.drop("seq_len").with_columns(precision=pl.Series(["bf16", "bf16", "fp32", "fp32"]))
    with pytest.raises(gt.TelemetryError, match=r"factor of 3, and they differ in 'precision'"):
        fit_memory(runs)
    for table, settings in ((runs, []), (runs.drop("precision"), None)):
        with pytest.warns(gt.TelemetryWarning, match="one workload"):
            assert fit_memory(table, settings=settings).predict(8)["peak_mib"][0] == pytest.approx(27_000)


def test_a_column_that_the_runs_say_nothing_of_is_not_ignored():
    same_tokens = ONE_MODEL.with_columns(seq_len=16_384 // pl.col("batch_size"))
    with pytest.warns(gt.TelemetryWarning, match="vary but are not used: 'seq_len'"):
        confounded = fit_memory(same_tokens)
    with pytest.raises(gt.TelemetryError, match="'seq_len' without the batch size"):
        fit_memory(same_tokens, settings="seq_len")
    for model in (confounded, fit_memory(ONE_MODEL.with_columns(seq_len=512))):
        with pytest.warns(gt.TelemetryWarning, match="what 'seq_len' does"):
            predicted = model.predict({"batch_size": 32, "seq_len": [512, 2048]})
        assert predicted.select("peak_mib", "extrapolated").rows() == [(pytest.approx(4200), False), (None, True)]
    with pytest.warns(gt.TelemetryWarning, match="had no 'seq_len'"):
        assert fit_memory(ONE_MODEL).predict({"batch_size": 16, "seq_len": 8192})["extrapolated"][0]


def test_a_new_model_may_have_a_new_name():
    runs = simulated_runs(50, seed=0).with_columns(model=pl.format("net{}", "parameters"), **{"^tag$": 1}, tags=[1, 2])
    assert fit_memory(runs[:40]).predict(runs[40:])["peak_mib"].count() == 10


def test_a_size_of_zero_is_unknown():
    runs = simulated_runs(50, seed=0).with_columns(pl.col("parameters").shift(2, fill_value=0))
    with pytest.warns(gt.TelemetryWarning, match="2 runs set aside"):
        model = fit_memory(runs)
    assert model.predict(runs).select(pl.col("peak_mib", "sm_active").null_count()).row(0) == (2, 2)
