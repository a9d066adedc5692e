"""The collector on real hardware: `pytest -m gpu`, with PyTorch, on a GPU that nothing else is using."""

import shutil
import time

import pytest

import gputelemetry as gt


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a real NVIDIA GPU")
def test_a_matrix_product_is_compute_bound_and_a_copy_is_memory_bound():
    torch = pytest.importorskip("torch", reason="needs PyTorch and a real NVIDIA GPU")
    if not torch.cuda.is_available():
        pytest.skip("needs a real NVIDIA GPU")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    source, target = (torch.zeros(2**28, device="cuda") for _ in range(2))
    work = {"product": lambda: matrix @ matrix, "copy": lambda: target.copy_(source)}
    for step in work.values():
        step()  # loading the kernels takes a while

    with gt.Collector(interval=0.5) as collector:
        for name, step in work.items():
            collector.mark(name)
            until = time.monotonic() + 8
            while time.monotonic() < until:
                step()
                torch.cuda.synchronize()

    phases = collector.phases().drop_nulls("phase")
    assert (phases["energy_j"] > 0).all()
    if not phases["dram_active_mean"].count():
        pytest.skip("this GPU has neither GPM nor a working DCGM")
    assert phases.select("phase", "bound").rows() == [("product", "compute"), ("copy", "memory")]
