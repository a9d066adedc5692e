"""Run a forward and backward pass on PyTorch's fake tensors, counting the bytes that real ones would hold.

Only this module and `cuda_kernels` import PyTorch at their top.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gputelemetry.core.errors import TelemetryError
from gputelemetry.training import checks
from gputelemetry.training.cuda_kernels import cuda_kernels

_BLOCK_BYTES = 512  # the CUDA allocator's smallest unit


@dataclass(frozen=True)
class StepMemory:
    """This is what a training step holds. `final_bytes` are still held after the backward pass, for the optimizer."""

    peak_bytes: int
    final_bytes: int
    weight_bytes: int
    gradient_bytes: int
    batch_size: int
    parameters: int
    activations: int


class _Meter(TorchDispatchMode):  # type: ignore[misc]
    """The meter counts each storage's bytes from the operation that makes it until it is freed. Views share one."""

    def __init__(self) -> None:
        super().__init__()
        self.held_bytes = self.peak_bytes = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in _tensors(result) if not tensor.is_sparse):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
                self.held_bytes += self._sizes[id(storage)]
                weakref.finalize(storage, self._free, id(storage))
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        return result

    def _free(self, key: int) -> None:
        self.held_bytes -= self._sizes.pop(key)


def dry_run(module: Any, inputs: Any, loss: Callable[[Any], Any] | None, autocast: bool) -> StepMemory:
    if not isinstance(module, torch.nn.Module):
        raise TelemetryError(f"a {type(module).__name__} is not a PyTorch module.", "Give a torch.nn.Module.")
    inputs = _as_batch(inputs, module)
    batch_size, meter = len(_tensors(inputs)[0]), _Meter()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), meter, cuda_kernels(), torch.enable_grad():
            twin = _fake_copy(module).train()
            weight_bytes, batch = meter.held_bytes, tree_map_only(torch.Tensor, _fake, inputs)
            outputs = _count_outputs(twin)
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                result = twin(**batch) if isinstance(batch, dict) else twin(*batch)
                total = (loss or _sum_of_squares)(result)
            total.backward()
            gradients = [weights.grad for weights in twin.parameters() if weights.grad is not None]
            return StepMemory(
                peak_bytes=meter.peak_bytes,
                final_bytes=meter.held_bytes,
                weight_bytes=weight_bytes,
                gradient_bytes=sum(gradient.numel() * gradient.element_size() for gradient in gradients),
                batch_size=batch_size,
                parameters=sum(weights.numel() for weights in twin.parameters()),
                activations=sum(outputs) // batch_size,
            )
    except Exception as error:  # the module is the user's code, and can raise anything
        cause = f"the module cannot be trained on shapes alone: {type(error).__name__}: {str(error).strip()[:300]}"
        raise TelemetryError(cause, _cure(module, inputs)) from error


def _cure(module: Any, inputs: Any) -> str:
    has_tokens = any(isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) for layer in module.modules())
    if has_tokens and all(tensor.is_floating_point() for tensor in _tensors(inputs)):
        return "If the module takes tokens, give --dtype int64; in Python, a tensor of that type instead of a shape."
    return (
        "Check the inputs' shapes and types (--shape, --dtype). "
        "If the module looks at values, measure it and use fit_memory."
    )


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _as_batch(inputs: Any, module: Any) -> Any:
    """Turn a shape, a tensor or a collection of tensors into the module's positional or keyword arguments."""
    if isinstance(inputs, tuple | list) and inputs and all(isinstance(size, Integral) for size in inputs):
        dtype = next((weights.dtype for weights in module.parameters() if weights.is_floating_point()), None)
        inputs = torch.empty([checks.count("a size of the input", size) for size in inputs], dtype=dtype, device="meta")
    batch = dict(inputs) if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else (inputs,)
    tensors = _tensors(batch)
    if not tensors or not tensors[0].dim() or not len(tensors[0]):
        raise TelemetryError("the inputs hold no batch.", "Give a shape such as (32, 3, 224, 224), or tensors.")
    return batch


def _fake(tensor: Any) -> Any:
    """Make a fake of a tensor. It poses as a CPU tensor, since a build without CUDA takes gradients of no other."""
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(fake, tensor.requires_grad)
    return fake


def _fake_copy(module: Any) -> Any:
    """Copy a module with fakes for its tensors, so that what the pass caches or updates never reaches the original."""
    plain = [value for layer in module.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor)]
    originals = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers(), *plain)}
    return copy.deepcopy(module, {key: _fake(tensor) for key, tensor in originals.items()})


def _count_outputs(module: Any) -> list[int]:
    """Give a list to which the size of each innermost layer's output is appended as the layer runs."""
    sizes: list[int] = []
    for layer in module.modules():
        # Attention uses its child's weights without calling it.
        if not any(True for _ in layer.children()) or isinstance(layer, torch.nn.MultiheadAttention):
            layer.register_forward_hook(lambda _, __, output: sizes.extend(t.numel() for t in _tensors(output)))
    return sizes


def _sum_of_squares(result: Any) -> Any:
    # Squaring gives the backward pass a full gradient to start from, as a real loss does. A bare sum would not.
    terms = [tensor.square().sum() for tensor in _tensors(result) if tensor.requires_grad]
    if not terms:
        raise ValueError("no output needs a gradient; if the output is an object of your own, give a loss.")
    return sum(terms)
