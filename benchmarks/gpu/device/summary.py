"""What went wrong, and how the times compare with the targets."""

from collections.abc import Iterator, Sequence
from typing import Any

Record = dict[str, Any]

RESULTS_VERSION = 1
_SQUARE = [4096, 4096]
# What is compared, the format, its peer, the least speed-up, and the case.
_TARGETS = (
    ("2:4 fp16", "nm2:4", "cublas", 1.0, {"pattern": "2:4", "half": True, "tokens": 4096}),
    ("CSR fp32 at 90% zeros", "csr", "cusparse", 2.0, {"pattern": "unstructured 0.9", "half": False, "tokens": 128}),
    ("one token at 90% zeros", "csr", "cublas", 3.0, {"pattern": "unstructured 0.9", "half": False, "tokens": 1}),
)
_MODEL_TARGET = 0.9


def is_failure(record: Record) -> bool:
    return "failure" in record or record.get("error", 0) > record.get("tolerance", 0)


def summary(records: Sequence[Record]) -> Iterator[str]:
    failures = [record for record in records if is_failure(record)]
    yield f"{sum('error' in record for record in records)} answers checked, {len(failures)} failures"
    yield from (f"FAILED {record}" for record in failures)
    yield from dict.fromkeys(f"note: {r.get('way', r['name'])}: {r['note']}" for r in records if "note" in r)
    right = (r for r in records if not is_failure(r) and r.get("peer_error", 0) <= r.get("tolerance", 0))
    timed = [record for record in right if "seconds" in record]
    for label, stored, peer, least, case in _TARGETS:
        same = [record for record in timed if (case | {"shape": _SQUARE}).items() <= record.items()]
        ours, theirs = ([r["seconds"] for r in same if r["name"].startswith(name)] for name in (stored, peer))
        yield _verdict(f"{label}, 4096x4096, against {peer}", ours, theirs, least)
    for name in dict.fromkeys(record["name"] for record in timed if "way" in record):
        ways = {record["way"]: [record["seconds"]] for record in timed if record["name"] == name}
        for peer in ("onnxruntime", "onnxruntime with tf32"):
            yield _verdict(f"{name} against {peer}", ways.get("graph", []), ways.get(peer, []), _MODEL_TARGET)


def _verdict(label: str, ours: Sequence[float], theirs: Sequence[float], least: float) -> str:
    if not ours or not theirs:
        return f"{label}: not measured"
    speed_up = min(theirs) / min(ours)
    return f"{label}: {speed_up:.2f}x, target {least}x {'met' if speed_up >= least else 'MISSED'}"
