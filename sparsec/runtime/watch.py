"""Let Ctrl-C, or any signal whose handler raises, stop a call that is running in native code."""

import ctypes
import threading
import time
from collections.abc import Iterator

_Poll = ctypes.CFUNCTYPE(ctypes.c_int)


class Watch:
    """The library calls `poll` a few times a second, and Python then runs the handlers that are due."""

    def __init__(self, thread: threading.Thread, deadline: float) -> None:
        self.thread, self.deadline = thread, deadline
        self.raised: list[BaseException] = []
        # A function would run the handlers on entry, outside any `try`, and ctypes would swallow what they raise.
        self.poll = _Poll(_started(_verdicts(self.raised, deadline)).__next__)


def _started(verdicts: Iterator[int]) -> Iterator[int]:
    next(verdicts)
    return verdicts


def _verdicts(raised: list[BaseException], deadline: float) -> Iterator[int]:
    """1 means stop."""
    try:
        yield 0
        while time.monotonic() < deadline:
            yield 0
        raise TimeoutError
    except GeneratorExit:
        raise
    except BaseException as error:
        raised.append(error)
    yield 1
