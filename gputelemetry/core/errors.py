"""The errors and warnings that users see."""

import os
import warnings


class TelemetryError(Exception):
    """Something the user can put right. The message gives the place, the cause and the cure."""

    def __init__(
        self, cause: str, cure: str = "", path: str | os.PathLike[str] | None = None, line: int | None = None
    ) -> None:
        # All four go to the base class, so that the error survives pickling on its way back from a worker.
        super().__init__(cause, cure, path, line)
        self.cause, self.cure, self.path, self.line = cause, cure, path, line

    def __str__(self) -> str:
        where = "" if self.path is None else f"{place(self.path, self.line)}: "
        return f"{where}{self.cause}\n{self.cure}".rstrip()


class NotTelemetryError(TelemetryError):
    """A file is not in any format that we read. In a folder, such a file is passed over with a note."""


class JobTableError(NotTelemetryError):
    """What was given as samples is a job table. Some functions take either."""


class NoSamplesError(TelemetryError):
    """A file holds no samples. That is normal for one file among many, as after an LDMS rollover."""


class TelemetryWarning(UserWarning):
    """The result stands, but something was set aside or assumed."""


def place(path: str | os.PathLike[str], line: int | None = None) -> str:
    """Spell a position as editors do: `file:line`."""
    return os.fspath(path) if line is None else f"{os.fspath(path)}:{line}"


def quoted(text: object, longest: int = 60) -> str:
    """Quote a piece of the user's input for a message, cut to a readable length."""
    text = str(text)
    return repr(text if len(text) <= longest else text[:longest] + "...")


def warn(message: str) -> None:
    """Issue a `TelemetryWarning` from inside a public function, pointing at its caller."""
    warnings.warn(message, TelemetryWarning, stacklevel=3)
