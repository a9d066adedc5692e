"""Estimate the peak GPU memory of a training step before any run, by formula or from a PyTorch module."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gputelemetry.core.counters import MIB
from gputelemetry.core.errors import TelemetryError
from gputelemetry.training import checks

RESERVE_MIB = 2048.0  # what CARMA keeps free beyond a job's need
CONTEXT_MIB = 1024.0  # a round allowance for the CUDA context and its libraries
# Workspaces and the allocator's cache grow with the tensors. docs/reference/training-memory.md has the coverage.
_FORMULA_MARGIN_SHARE = 0.5
# A dry run counts every tensor. It misses the libraries' buffers, which do not grow with the model; the blocks that the
# allocator cannot reuse, which do; and the workspaces of convolutions, which grow with their activations.
_BUFFERS_MIB, _FRAGMENTED_SHARE, _WORKSPACE_SHARE = 3072.0, 0.05, 0.5
_PARTS = ("weights", "gradients", "optimizer", "activations", "context")
# For each trained parameter: the values that the optimizer keeps, and those that it makes during its step.
_OPTIMIZERS = {"sgd": (0, 0), "momentum": (1, 0), "adagrad": (1, 1), "rmsprop": (1, 1), "adam": (2, 1), "adamw": (2, 1)}


@dataclass(frozen=True, repr=False, kw_only=True)
class MemoryEstimate:
    """A memory estimate is a training step's likely peak, with a margin against an underestimate.

    Attributes:
        parameters: The number of the model's parameters.
        activations: The number of values that the model's layers put out for one sample.
        weights_mib, gradients_mib, optimizer_mib, activations_mib, context_mib: Parts that add up to the peak.
            They are not all held at once, so the activations count for what they add to the weights and gradients,
            and the optimizer for what it adds to those three.
    """

    peak_mib: float
    margin_mib: float
    batch_size: int
    parameters: int
    activations: int
    weights_mib: float | None = None
    gradients_mib: float | None = None
    optimizer_mib: float | None = None
    activations_mib: float | None = None
    context_mib: float | None = None

    @property
    def request_mib(self) -> float:
        """The memory that the GPU should have: the peak plus the margin."""
        return self.peak_mib + self.margin_mib

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"request_mib": self.request_mib}

    def __repr__(self) -> str:
        parts = {part: getattr(self, f"{part}_mib") for part in _PARTS}
        lines = [
            f"About {self.peak_mib:,.0f} MiB at batch size {self.batch_size:,}. "
            f"Allow {self.request_mib:,.0f} MiB, with a margin of {self.margin_mib:,.0f}.",
            *(f"  {part:<12}{mib:>9,.0f} MiB" for part, mib in parts.items() if mib is not None),
            "It is an estimate, and can still be too low. A short run measures the peak.",
        ]
        return "\n".join(lines)


def estimate_memory(
    *,
    parameters: int,
    activations: int,
    batch_size: int,
    optimizer: str = "adam",
    activation_bytes: float = 4,
    context_mib: float = CONTEXT_MIB,
    method: str = "default",
) -> MemoryEstimate:
    """Estimate the peak by formula, for 32-bit weights.

    Args:
        parameters: The number of the model's parameters.
        activations: The number of values that the model's layers put out for one sample.
        batch_size: Samples in a step, on one GPU.
        optimizer: "sgd", "momentum", "adagrad", "rmsprop", "adam" or "adamw".
        activation_bytes: 2 for mixed precision.
        context_mib: What a process takes on the GPU before its first tensor.
        method: "default"; or "horus", which charges gradients once per sample and knows no optimizer or context.

    >>> estimate_memory(parameters=2**20, activations=2**18, batch_size=100, context_mib=0).peak_mib
    120.0
    """
    parameters, batch_size = checks.count("parameters", parameters), checks.count("batch_size", batch_size)
    activations = checks.count("activations", activations)
    batch_bytes = checks.number("activation_bytes", activation_bytes, least=0.5, most=8) * batch_size * activations
    kept, scratch = _OPTIMIZERS[checks.choice("optimizer", optimizer, _OPTIMIZERS)]
    context_mib = checks.number("context_mib", context_mib)
    weight_bytes = 4 * parameters
    if checks.choice("method", method, ("default", "horus")) == "horus":
        parts = (weight_bytes, batch_size * weight_bytes, 0, batch_bytes, 0.0)
    else:
        parts = (weight_bytes, weight_bytes, (kept + scratch) * weight_bytes, batch_bytes, context_mib * MIB)
    margin_mib = RESERVE_MIB + _FORMULA_MARGIN_SHARE * sum(parts) / MIB
    return _from_parts(parts, margin_mib, batch_size, parameters, activations)


def estimate_module_memory(
    module: Any,
    inputs: Any,
    *,
    loss: Callable[[Any], Any] | None = None,
    optimizer: str = "adam",
    autocast: bool = False,
    context_mib: float = CONTEXT_MIB,
) -> MemoryEstimate:
    """Estimate the peak by running a training step on tensors that have shapes but no memory.

    Args:
        module: A `torch.nn.Module`, which is not changed. Built under `torch.device("meta")`, it takes no memory.
        inputs: A batch: its shape, a tensor, or a tuple or dict of tensors. The first dimension is the batch size.
        loss: A function from the module's output to a scalar. By default, the output's sum of squares.
        optimizer: "sgd", "momentum", "adagrad", "rmsprop", "adam" or "adamw".
        autocast: Whether the forward pass runs in 16-bit mixed precision.
        context_mib: What a process takes on the GPU before its first tensor.

    >>> layer = torch.nn.Linear(1000, 10)  # doctest: +SKIP
    >>> estimate_module_memory(layer, (64, 1000)).parameters  # doctest: +SKIP
    10010
    """
    kept, scratch = _OPTIMIZERS[checks.choice("optimizer", optimizer, _OPTIMIZERS)]
    context_mib = checks.number("context_mib", context_mib)
    require_torch()
    from gputelemetry.training.dry_run import dry_run

    step = dry_run(module, inputs, loss, autocast)
    weights, gradients = step.weight_bytes, step.gradient_bytes
    # The optimizer's scratch counts only where it is more than the activations that were freed before it.
    optimizer_bytes = kept * gradients + max(step.final_bytes + scratch * gradients - step.peak_bytes, 0)
    activation_bytes = step.peak_bytes - weights - gradients
    parts = (weights, gradients, optimizer_bytes, activation_bytes, context_mib * MIB)
    margin_mib = module_margin_mib(sum(parts) / MIB, activation_bytes / MIB * _convolution_share(module))
    return _from_parts(parts, margin_mib, step.batch_size, step.parameters, step.activations)


def module_margin_mib(peak_mib: float, convolved_mib: float) -> float:
    """Give the margin for a dry run's peak, of which `convolved_mib` are the activations of convolutions."""
    return _BUFFERS_MIB + _FRAGMENTED_SHARE * peak_mib + _WORKSPACE_SHARE * convolved_mib


def _convolution_share(module: Any) -> float:
    """Give the share of convolutions among the layers that have a matrix of weights or a kernel."""
    layers = [layer for layer in module.modules() if any(own.dim() > 1 for own in layer.parameters(recurse=False))]
    return sum(hasattr(layer, "kernel_size") for layer in layers) / max(len(layers), 1)


def require_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise TelemetryError("this needs PyTorch.", "Install gputelemetry with its extra [torch].") from error
    return torch


def _from_parts(
    parts_bytes: Sequence[float], margin_mib: float, batch_size: int, parameters: int, activations: int
) -> MemoryEstimate:
    return MemoryEstimate(
        peak_mib=sum(parts_bytes) / MIB,
        margin_mib=margin_mib,
        batch_size=batch_size,
        parameters=parameters,
        activations=activations,
        **{f"{part}_mib": size / MIB for part, size in zip(_PARTS, parts_bytes, strict=True)},
    )
