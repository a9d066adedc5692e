"""When to sample, by the monotonic clock."""

import time
from collections.abc import Callable, Iterator

# A closing sample so soon after the last would add nothing: the sensors are no faster.
_CLOSING_GAP_S = 0.1


class Schedule:
    """Ticks at `origin` + n × `interval`, however long each takes, and once more on being stopped.

    `is_stopped_within` sleeps for so many seconds, or until the stop. Ticks that are overrun are `missed`, and never
    made up in a burst.
    """

    def __init__(
        self,
        origin: float,
        interval: float,
        is_stopped_within: Callable[[float], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._origin, self._interval, self._is_stopped_within, self._clock = origin, interval, is_stopped_within, clock
        self.missed = 0

    def __iter__(self) -> Iterator[float]:
        number = 0
        while True:
            yield (last := self._clock())
            next_number = max(number + 1, round((self._clock() - self._origin) / self._interval))
            self.missed += next_number - number - 1
            number = next_number
            if self._is_stopped_within(max(self._origin + number * self._interval - self._clock(), 0)):
                break
        if (now := self._clock()) - last >= _CLOSING_GAP_S:
            yield now
