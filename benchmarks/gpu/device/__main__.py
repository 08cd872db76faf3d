"""Check and time sparsec's CUDA kernels on this machine's GPU, and write the results as JSON.

Correctness comes first, then the headline cases, then the timings to which the cost model's prices are fitted.
"""

import argparse
import sys
import time
from pathlib import Path

import sparsec

from .results import Results
from .summary import is_failure, summary
from .supervisor import supervise
from .worker import FOLDER, all_jobs


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python3 -m device", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("results.json"))
    parser.add_argument("--only", default="", help="run the jobs whose name or stage contains this")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls of each case")
    parser.add_argument("--minutes", type=float, default=7, help="end within this time, whatever is left to do")
    arguments = parser.parse_args()
    jobs = [job for job in all_jobs() if arguments.only in f"{job['stage']}: {job['name']}"]
    if not jobs or arguments.repeats < 1 or not arguments.minutes > 0:
        parser.error("--only matches no job, or --repeats or --minutes is too small")
    try:
        for job in [job for job in jobs if "module" in job][:1]:
            sparsec.load(FOLDER / job["module"])
        results = Results(arguments.output)
    except (sparsec.SparsecError, OSError) as error:
        sys.exit(str(error))
    supervise(jobs, arguments.repeats, began + 0.99 * 60 * arguments.minutes, results)
    print(*summary(results.records), f"wrote {arguments.output}", sep="\n")
    return int(any(map(is_failure, results.records)))


if __name__ == "__main__":
    sys.exit(main())
