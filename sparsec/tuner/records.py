"""What the tuner has measured: a file for each machine and kind of layer, replaced whole or not at all."""

import hashlib
import json
import math
import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sparsec.errors import SparsecWarning
from sparsec.formats.dense_runs import DenseRuns
from sparsec.formats.dense_words import DenseWords
from sparsec.formats.stream import Stream
from sparsec.runtime.cache import cache_root
from sparsec.schedules.cpu.encodings.encoded import Encoded
from sparsec.schedules.cpu.encodings.levels import Levels
from sparsec.schedules.cpu.integer.dot import Dot

VERSION = 1
# Classes of formats, which key the times.
_RENAMED = {"PairedRows": "Winograd", "Gathered": "FewTokenSell", "Switched": "CscOrSell"}
_OLD_INTEGER = re.compile(r"Integer(Dense|Blocks|Gathered)\(tile=(\d+), height=(\d+), saturating=(True|False)\)")


@dataclass(frozen=True)
class Record:
    machine: str
    layer: str

    @property
    def path(self) -> Path | None:
        root, key = cache_root(), hashlib.sha256(repr((self.machine, self.layer)).encode()).hexdigest()[:32]
        return root and root / "tuning" / f"{key}.json"

    def read(self) -> dict[str, float]:
        """Seconds, by the repr of the format. A record of another version is as good as none."""
        if not self.path:
            return {}
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["version"] != VERSION:
                return {}
            seconds = {_current(name): float(value) for name, value in stored["seconds"].items()}
            if (stored["machine"], stored["layer"]) != (self.machine, self.layer):
                raise ValueError("it is for another layer or machine")
            if not all(0 < value < math.inf for value in seconds.values()):
                raise ValueError("it holds an impossible time")
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            warnings.warn(f"skipping the damaged tuning record {self.path}: {error}", SparsecWarning, stacklevel=1)
            return {}
        return seconds

    def write(self, seconds: Mapping[str, float]) -> None:
        """Of two tuners that write at once, the later one wins. A reader sees one of them whole."""
        if not self.path:
            return
        text = json.dumps({"version": VERSION, "machine": self.machine, "layer": self.layer, "seconds": dict(seconds)})
        draft = None
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(".draft", dir=self.path.parent)
            with os.fdopen(handle, "w") as file:
                file.write(text)
            Path(draft).replace(self.path)
        except OSError as error:
            message = f"cannot keep tuning records in {self.path.parent}: {error.strerror}; set SPARSEC_CACHE_DIR"
            warnings.warn(message, SparsecWarning, stacklevel=1)
        finally:
            with suppress(OSError):
                if draft:
                    Path(draft).unlink()


def _current(format: str) -> str:
    kind, bracket, fields = _OLD_INTEGER.sub(_encoded, format).partition("(")
    return _RENAMED.get(kind, kind) + bracket + fields


def _encoded(old: re.Match[str]) -> str:
    """Integer formats once were classes of their own."""
    kind, tile, height, levels = old[1], int(old[2]), int(old[3]), Levels(Dot("", 0, False, old[4] == "True"))
    sparse = Stream(word=levels.word, tile=tile, height=height, blocks=kind == "Blocks", every_row=True)
    dense = (DenseRuns if levels.word.run else DenseWords)(height=4, tile=tile, word=levels.word)
    return repr(Encoded(dense if kind == "Dense" else sparse, levels))
