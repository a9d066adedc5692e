"""A simulated GPU node, for the collector's tests and its benchmark."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def build(folder):
    """Compile the `new` and `old` drivers, and wrap each tool as a command in a folder of its name."""
    for name, flags in (("new", []), ("old", ["-DOLD_DRIVER"])):
        (folder / name).mkdir()
        library = folder / name / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, HERE / "nvml.c"], check=True)
    for tool, flags in (("dcgmi", "-IS"), ("tegrastats", "-IS"), ("nvidia-smi", "-I")):
        (folder / tool).mkdir()
        command = shlex.join([sys.executable, flags, str(HERE / f"{tool}.py")])
        (folder / tool / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / tool / tool).chmod(0o755)
    # A PATH of only these keeps a real dcgmi or tegrastats out of it.
    (folder / "bin").mkdir()
    for tool in ("sh", "cat", "sleep"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    return folder


def environment(built, gpus="h100", *, driver="new", tools=(), **variables):
    """Our environment as it would be on a node called n1 with these GPUs, outside Slurm."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "CUDA_", "STANDIN_"))}
    return kept | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(built / driver), kept.get("LD_LIBRARY_PATH")])),
        "PATH": os.pathsep.join(str(built / name) for name in (*tools, "bin")),
        "STANDIN_GPUS": gpus,
        "SLURMD_NODENAME": "n1",
        **{name: str(value) for name, value in variables.items()},
    }
