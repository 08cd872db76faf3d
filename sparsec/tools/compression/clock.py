"""The time that is left."""

import time


class OutOfTime(Exception):
    """Ends the attempt that is under way."""


class Clock:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()
        self.reserve = 0.0  # for scoring the attempt, which cannot be cut short

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.spent - self.reserve

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime
