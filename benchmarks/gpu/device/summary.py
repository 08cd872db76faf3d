"""What went wrong, and how the times compare with the targets."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Record = dict[str, Any]

RESULTS_VERSION = 2
BERT_BASE = "BERT-base, 2:4, precision 16"


class Headline(NamedTuple):
    """A square product, and the speed-ups over its peer that an H100 must and should reach."""

    formats: tuple[str, ...]
    half: bool
    pattern: str
    side: int
    tokens: tuple[int, ...]
    peer: str
    targets: tuple[float, ...]


HEADLINES = (
    Headline(("nm2:4",), True, "2:4", 4096, (4096,), "cublas", (1, 1.7)),
    Headline(("bitmask", "delta"), True, "unstructured 0.7", 8192, (1, 16), "cublas", (1.3, 2.3)),
    Headline(("csr",), False, "unstructured 0.9", 4096, (128,), "cusparse", (2, 4)),
)
_MODEL_TARGETS = {(BERT_BASE, "PyTorch compiled"): (1, 1.5)}
# onnxruntime is timed from and to the host's memory, and PyTorch on the GPU's.
_OUR_WAYS = {
    "PyTorch eager": "dlpack",
    "PyTorch compiled": "dlpack",
    "onnxruntime": "graph",
    "onnxruntime with tf32": "graph",
}


def is_failure(record: Record) -> bool:
    return "failure" in record or record.get("error", 0) > record.get("tolerance", 0)


def summary(records: Sequence[Record]) -> Iterator[str]:
    failures = [record for record in records if is_failure(record)]
    yield f"{sum('error' in record for record in records)} answers checked, {len(failures)} failures"
    yield from (f"FAILED {record}" for record in failures)
    yield from dict.fromkeys(f"note: {r.get('way', r['name'])}: {r['note']}" for r in records if "note" in r)
    right = (r for r in records if not is_failure(r) and r.get("peer_error", 0) <= r.get("tolerance", 0))
    timed = [record for record in right if "seconds" in record]
    for line in HEADLINES:
        for tokens in line.tokens:
            case = {"half": line.half, "pattern": line.pattern, "shape": [line.side] * 2, "tokens": tokens}
            same = [r for r in timed if case.items() <= r.items() and not r.get("format", {}).get("codes")]
            ours, theirs = (
                [r["seconds"] for r in same if r["name"].startswith(name)] for name in (line.formats, line.peer)
            )
            kind = f"{'/'.join(line.formats)} fp{16 if line.half else 32}, {line.pattern}"
            label = f"{kind}, {line.side}x{line.side}, {tokens} tokens"
            yield _verdict(f"{label}, against {line.peer}", ours, theirs, line.targets)
    for name in dict.fromkeys([BERT_BASE, *(record["name"] for record in timed if "way" in record)]):
        ways = {record["way"]: [record["seconds"]] for record in timed if record["name"] == name}
        for peer, way in _OUR_WAYS.items():
            if (targets := _MODEL_TARGETS.get((name, peer), ())) or peer in ways:
                yield _verdict(f"{name}, against {peer}", ways.get(way, []), ways.get(peer, []), targets)


def _verdict(label: str, ours: Sequence[float], theirs: Sequence[float], targets: Sequence[float]) -> str:
    if not ours or not theirs:
        return f"{label}: not measured"
    speed_up = min(theirs) / min(ours)
    judged = (
        f", {kind} {least}x {'met' if speed_up >= least else 'MISSED'}"
        for kind, least in zip(("must", "goal"), targets, strict=False)
    )
    return f"{label}: {speed_up:.2f}x{''.join(judged)}"
