"""The command line: parse, call, print. Results go to stdout and all else to stderr.

Commands import the library inside their bodies, so that `--help` does not wait for it.
"""

import atexit
import gc
import os
import sys
import warnings

from gputelemetry.core.errors import TelemetryError, TelemetryWarning, quoted
from gputelemetry.core.text import printable

USER_ERROR = 2


def main() -> None:
    # numpy's BLAS would start a thread for each core, which is slow to do, and we never use it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing makes many objects and no garbage. Looking for some, then and at exit, costs a short command a tenth.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from gputelemetry.cli.commands import app

    with warnings.catch_warnings():
        warnings.simplefilter("always", TelemetryWarning)
        warnings.showwarning = lambda message, *_, **__: tell(f"note: {message}")
        try:
            try:
                app(prog_name="gputelemetry")
            finally:
                print(end="", flush=True)  # a full disk may show only now
        except TelemetryError as error:
            _fail(error)
        except UnicodeEncodeError as error:
            cause = f"{quoted(error.object)} cannot be written in {error.encoding}."
            _fail(TelemetryError(cause, "Use names in UTF-8, and a locale such as C.UTF-8."))
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries to write the rest once more as it exits
            if isinstance(error, BrokenPipeError):
                sys.exit(1)
            _fail(TelemetryError(f"{error}.", "Check the space and permissions."))


def _fail(error: TelemetryError) -> None:
    tell(f"error: {error}")
    sys.exit(USER_ERROR)


def tell(message: object) -> None:
    print(printable(message, keep_lines=True), file=sys.stderr)
