"""Check and time sparsec's CUDA kernels on this machine's GPU, and write the results as JSON."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import sparsec

from .jobs import JOBS, Record
from .summary import RESULTS_VERSION, is_failure, summary

_FOLDER = Path(__file__).resolve().parent.parent
_JOB_SECONDS = 300
_MARK = "record: "  # libraries print too


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m device", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("results.json"))
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--repeats", type=int, default=9, help="timed calls of each case")
    parser.add_argument("--minutes", type=float, default=60, help="start no job after this long")
    parser.add_argument("--first", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    jobs = [job for job in json.loads((_FOLDER / "jobs.json").read_text()) if arguments.only in job["name"]]
    if not jobs or arguments.repeats < 1:
        parser.error("--only matches no job, or --repeats is below 1")
    if arguments.first is not None:
        _work(jobs, arguments.first, arguments.repeats, time.monotonic() + 60 * arguments.minutes)
        return 0
    try:
        for job in [job for job in jobs if "module" in job][:1]:
            sparsec.load(_FOLDER / job["module"])
    except sparsec.SparsecError as error:
        sys.exit(str(error))
    records = _supervise(jobs, arguments)
    print(*summary(records), f"wrote {arguments.output}", sep="\n")
    return int(any(map(is_failure, records)))


def _work(jobs: list[Record], first: int, repeats: int, deadline: float) -> None:
    for number in range(first, len(jobs)):
        if time.monotonic() > deadline:
            break
        print(_MARK + json.dumps({"begin": number}), flush=True)
        signal.alarm(_JOB_SECONDS)  # ends a process whose kernel hangs
        for record in JOBS[jobs[number]["kind"]](_FOLDER, jobs[number], repeats):
            print(_MARK + json.dumps(record), flush=True)


def _supervise(jobs: list[Record], arguments: argparse.Namespace) -> list[Record]:
    """A kernel's fault ruins its process's CUDA context, so after one a new process takes up the next job."""
    records: list[Record] = []
    document = {"version": RESULTS_VERSION, "device": _device_name(), "records": records}
    first, deadline = 0, time.monotonic() + 60 * arguments.minutes
    while first < len(jobs):
        settings = [f"--only={arguments.only}", f"--repeats={arguments.repeats}", f"--first={first}"]
        command = [sys.executable, "-m", "device", *settings, f"--minutes={(deadline - time.monotonic()) / 60}"]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        said = ""
        with subprocess.Popen(
            command, cwd=_FOLDER, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as worker:
            for line in worker.stdout or ():
                if not line.startswith(_MARK):
                    said = (said + line)[-1000:]
                elif "begin" in (record := json.loads(line.removeprefix(_MARK))):
                    first = record["begin"]
                    print(f"[{first + 1}/{len(jobs)}] {jobs[first]['name']}", file=sys.stderr)
                    arguments.output.write_text(json.dumps(document, indent=1))
                else:
                    records.append(record)
        if worker.returncode == 0:
            break
        records.append({"name": jobs[first]["name"], "failure": f"exit status {worker.returncode}: {said}"})
        first += 1
    if first < len(jobs) - 1:
        print(f"out of time: the jobs after {jobs[first]['name']} were not run", file=sys.stderr)
    arguments.output.write_text(json.dumps(document, indent=1))
    return records


def _device_name() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    said = subprocess.run(query, capture_output=True, text=True, check=False).stdout if shutil.which(query[0]) else ""
    return said.partition("\n")[0] or "an unnamed GPU"


if __name__ == "__main__":
    sys.exit(main())
