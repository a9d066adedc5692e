"""Write a file so that a failure leaves the earlier one whole, and nobody new can read it."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import polars as pl

from gputelemetry.core.errors import TelemetryError

_OWNER_ONLY, _GROUP_READS, _READ_AND_WRITE = 0o600, 0o640, 0o666


def replace_file(path: Path, write: Callable[[IO[bytes]], object], *, is_private: bool = False) -> None:
    """Write a file under another name, and then put it in its place.

    A rewrite keeps the file's mode, group and access list. A new file that `is_private` is its owner's alone, unless
    its folder was prepared for a group.
    """
    # A name that cannot be foreseen, so that nobody can lay a link there, and two writers do not meet.
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        is_rewrite = path.exists()
        mode = _OWNER_ONLY if is_rewrite or is_private else _READ_AND_WRITE
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if is_rewrite:
                _copy_access(path, draft)
            elif is_private and is_prepared_for_a_group(path.parent):
                _give_group_of(path.parent, draft)
                draft.chmod(_GROUP_READS)
            write(file)
        draft.replace(path)
    except (OSError, pl.exceptions.PolarsError) as error:
        cause = f"cannot be written: {getattr(error, 'strerror', None) or error}."
        raise TelemetryError(cause, "Check the space and permissions.", path) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def is_prepared_for_a_group(folder: Path) -> bool:
    """Tell whether a folder is open to its group and closed to all others, which a plain mkdir does not make it."""
    mode = folder.stat().st_mode
    return bool(mode & stat.S_IXGRP) and not mode & stat.S_IRWXO


def make_private(folder: Path) -> None:
    """Make a folder, or take an empty one, and close it to all but its owner unless it was prepared for a group."""
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if not is_prepared_for_a_group(folder):
        with suppress(PermissionError):  # a disk without modes refuses to set them
            folder.chmod(stat.S_IRWXU)


def give_access_of(folder: Path, paths: Iterable[Path]) -> None:
    """Give some files and folders the group and permissions of `folder`, whatever the umask is."""
    model = folder.stat()
    for path in paths:
        own = path.stat()
        mode = stat.S_IMODE(model.st_mode) if stat.S_ISDIR(own.st_mode) else model.st_mode & _READ_AND_WRITE
        if own.st_gid != model.st_gid:
            _give_group_of(folder, path)
        with suppress(PermissionError):
            path.chmod(mode)


def _copy_access(earlier: Path, draft: Path) -> None:
    _give_group_of(earlier, draft)
    with suppress(OSError):  # only root can give a file away
        os.chown(draft, earlier.stat().st_uid, -1)
    with suppress(OSError, AttributeError):  # only Linux has such lists, which a draft inherits from its folder
        os.removexattr(draft, "system.posix_acl_access")
    with suppress(PermissionError):  # a disk without modes, as a FAT one, refuses to set them
        shutil.copystat(earlier, draft)
        os.utime(draft)


def _give_group_of(model: Path, draft: Path) -> None:
    wanted = model.stat()
    try:
        os.chown(draft, -1, wanted.st_gid)
    except OSError as error:
        has_rights_of_its_own = (wanted.st_mode & stat.S_IRWXG) >> 3 != wanted.st_mode & stat.S_IRWXO
        if has_rights_of_its_own and draft.stat().st_gid != wanted.st_gid:
            cause = f"this is shared with the group {wanted.st_gid}, to which you cannot give a file."
            raise TelemetryError(cause, "Give it a group of yours with chgrp, or write elsewhere.", model) from error
