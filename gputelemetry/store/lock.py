"""The writers' lock of a store, and what to say where a file system has none."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gputelemetry.core.errors import TelemetryError
from gputelemetry.files.output import give_access_of

LOCK = "lock"
_ENOTSUPP = 524  # the kernel's own code, which Cray's DVS lets through
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)


@contextmanager
def locked(root: Path, wait: float) -> Iterator[None]:
    """Be a store's only writer. The kernel releases the lock when its holder dies, so none is ever left stale."""
    lock, is_new = FileLock(root / LOCK, timeout=wait), not (root / LOCK).exists()
    try:
        lock.acquire()
    except Timeout as error:
        raise _refusal(root) from error
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise TelemetryError(
            f"this file system does not lock files here (flock gave error {error.errno}). Nothing was written.",
            "Run this on a node that mounts it directly, as a login node does, and not through DVS. On NFS, have its"
            " lock service started, or mount it with local_lock=flock and write from one node. Or keep the store on"
            " another disk.",
            root,
        ) from error
    try:
        if is_new:
            give_access_of(root, [root / LOCK])
        yield
    finally:
        lock.release()


def _refusal(root: Path) -> TelemetryError:
    if _has_flock(root):
        cause = "another ingest is writing to this store, or a prune, an erase or a backup is."
        return TelemetryError(cause, "Try again when it has finished, or queue behind it with --wait SECONDS.", root)
    return TelemetryError(
        "this file system has no flock, so this file stands for the lock. A crash leaves it behind, and so does a copy"
        " from a disk that has flock.",
        "If no ingest, prune or erase is running on any node, delete it. On Lustre, mount with flock.",
        root / LOCK,
    )


def _has_flock(root: Path) -> bool:
    try:
        FileLock(root / LOCK, timeout=0, fallback_to_soft=False).acquire().lock.release()
    except OSError as error:
        return error.errno != errno.ENOSYS
    return True
