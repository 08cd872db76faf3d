"""The file of results, which is whole and current at any time, so that a run that is cut short loses nothing."""

import json
import shutil
import subprocess
import time
from pathlib import Path

from .summary import RESULTS_VERSION, Record

_SAVING_SECONDS = 1


class Results:
    def __init__(self, path: Path) -> None:
        self.records: list[Record] = []
        self._path, self._device = path, _device_name()
        self.save()

    def add(self, record: Record) -> None:
        self.records.append(record)
        if time.monotonic() > self._saved + _SAVING_SECONDS:
            self.save()

    def save(self) -> None:
        document = {"version": RESULTS_VERSION, "device": self._device, "records": self.records}
        draft = self._path.with_name(f"{self._path.name}.new")
        draft.write_text(json.dumps(document))
        draft.replace(self._path)
        self._saved = time.monotonic()


def _device_name() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    said = subprocess.run(query, capture_output=True, text=True, check=False).stdout if shutil.which(query[0]) else ""
    return said.partition("\n")[0] or "an unnamed GPU"
