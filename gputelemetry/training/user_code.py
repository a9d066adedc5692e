"""Load the user's own functions and modules, from their names on the command line."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.training import checks
from gputelemetry.training.memory import require_torch


def find_function(target: str) -> Callable[[], Any]:
    """Load `train.py:name` or `package.module:name`. A file is imported by name, so that spawned workers can too."""
    location, _, name = target.rpartition(":")
    path = Path(location).expanduser().absolute() if location.endswith(".py") else None
    module_name = path.stem if path else location
    if not module_name or module_name.startswith(".") or not name.isidentifier():
        raise TelemetryError(f"{quoted(target)} does not name a function.", "Write it as train.py:make.")
    if path and not path.is_file():
        raise TelemetryError("no such file.", "Check the path.", location)
    sys.path.insert(0, str(path.parent if path else Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        cure = "Install what it needs, and keep dots out of a file's name."
        raise TelemetryError(f"cannot be imported: {error}.", cure, location) from error
    if path and Path(module.__file__ or "").resolve() != path.resolve():
        raise TelemetryError("a module that is already loaded has this name.", "Rename the file.", location)
    if not callable(function := getattr(module, name, None)):
        raise TelemetryError(f"there is no function {quoted(name)}.", "Check the name after the colon.", location)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        cause = f"{name} cannot be called without arguments: {error}."
        raise TelemetryError(cause, "Give them defaults, or name a function that takes none.", location) from error
    return function  # type: ignore[no-any-return]


def module_and_batch(target: str, shape: list[int], dtype: str) -> tuple[Any, Any]:
    """Build the user's module and a batch for it on the meta device, where they take no memory."""
    torch, build = require_torch(), find_function(target)
    if not isinstance(kind := getattr(torch, dtype, None), torch.dtype):
        raise TelemetryError(f"PyTorch has no type {quoted(dtype)}.", "Give one such as float32 or int64.")
    with torch.device("meta"):
        return build(), torch.empty([checks.count("a size of the input", size) for size in shape], dtype=kind)
