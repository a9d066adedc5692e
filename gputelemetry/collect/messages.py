"""Send lines of JSON over a pipe, between the sampler and the process that owns it."""

import json
import os
import select
from contextlib import suppress
from typing import Any

Message = dict[str, Any]


def send(descriptor: int, **message: object) -> bool:
    """Send a message, and tell whether that worked.

    One short write is atomic, so threads and forks can share a pipe.
    """
    try:
        os.write(descriptor, f"\n{json.dumps(message)}\n".encode())
    except OSError:
        return False
    return True


class Inbox:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.is_open = descriptor, True
        self._unfinished = b""

    def receive(self, timeout_s: float) -> list[Message]:
        """Give the messages that have arrived, waiting up to `timeout_s` for the first."""
        if not self.is_open or not is_ready(self.descriptor, select.POLLIN, timeout_s):
            return []
        data = os.read(self.descriptor, 2**16)
        self.is_open = bool(data)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        messages = []
        for line in lines:
            if line.startswith(b"{"):  # a driver or a site's start-up hook may print too
                with suppress(ValueError):
                    messages.append(json.loads(line))
        return messages


def is_ready(descriptor: int, event: int, timeout_s: float) -> bool:
    """Wait until a descriptor is ready, and tell if it is. `select` would fail in a job with over 1,024 open files."""
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(1000 * max(timeout_s, 0)))
