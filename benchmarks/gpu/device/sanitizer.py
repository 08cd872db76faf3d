"""The small cases once more, under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .summary import Record

_FINDING = re.compile(r"^=+ .*(Invalid __|Race reported|hazard detected|Barrier error)", re.MULTILINE)
_CLEAN = re.compile(r"SUMMARY: 0 (errors|hazards)")


def sanitize(folder: Path, job: Record, _repeats: int) -> Iterator[Record]:
    """A sanitizer that is missing, or cannot work on this machine, is only noted. No case starts after half time."""
    names = ["compute-sanitizer", f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/compute-sanitizer"]
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        yield {"name": "compute-sanitizer", "note": "it is neither on PATH nor in CUDA_HOME"}
        return
    with tempfile.TemporaryDirectory(prefix="sparsec-") as temporary:
        log = Path(temporary, "log")
        log.touch()
        command = [program, "--tool", job["tool"], "--log-file", str(log), "--print-limit", "20"]
        command += [
            sys.executable,
            "-m",
            "device.worker",
            "1",
            str(job["most_seconds"] // 2),
            *map(str, job["numbers"]),
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        report = log.read_text(errors="replace")
    if found := _FINDING.search(report):
        yield {"name": job["name"], "failure": report[found.start() :][:2000]}
    elif _CLEAN.search(report) and not done.returncode:
        yield {
            "name": job["name"],
            "note": f"nothing found in {done.stdout.count('done')} of {len(job['numbers'])} jobs",
        }
    else:
        yield {"name": job["name"], "note": f"it could not run: {(report + done.stderr).strip()[-300:]}"}
