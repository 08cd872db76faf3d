"""Run jobs in this process, and print their records: python3 -m device.worker REPEATS SECONDS NUMBER..."""

import json
import sys
import time
from itertools import takewhile
from pathlib import Path

from .jobs import JOBS
from .summary import Record

FOLDER = Path(__file__).resolve().parent.parent
MARK = "record: "  # libraries print too


def all_jobs() -> list[Record]:
    return [job | {"number": at} for at, job in enumerate(json.loads((FOLDER / "jobs.json").read_text()))]


def main() -> None:
    jobs, (repeats, seconds, *numbers) = all_jobs(), map(int, sys.argv[1:])
    last_start = time.monotonic() + seconds
    for number in takewhile(lambda _: time.monotonic() < last_start, numbers):
        for record in JOBS[jobs[number]["kind"]](FOLDER, jobs[number], repeats):
            print(f"\n{MARK}{json.dumps(record)}", flush=True)
        print(f"\n{MARK}{json.dumps({'done': number})}", flush=True)


if __name__ == "__main__":
    main()
