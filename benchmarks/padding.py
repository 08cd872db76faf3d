"""Time a batch of 32 that is half padding beside the same shape with none: `python benchmarks/padding.py [FOLDER]`."""

from functools import partial

import numpy as np
from harness import Feed, machine, model_arguments, model_file

import sparsec
from sparsec.tools.timing import onnxruntime_session, time_interleaved

BATCH, TARGET = 32, 1.7
CASES = (("minilm", 80, 32), ("minilm", 80, 128), ("bert-base", 90, 64))  # with their zeros and padded length


def batch(length: int, padded: bool) -> Feed:
    """The lengths of a padded one are spread evenly about half the longest."""
    random = np.random.default_rng(0)
    lengths = random.permutation(np.linspace(1, length - 1, BATCH).round()) if padded else np.full(BATCH, length)
    ids, mask = random.integers(1000, 20000, (BATCH, length)), np.arange(length) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def main() -> None:
    arguments = model_arguments(__doc__)
    print(machine(), end="\n\n")
    print("| case | no padding, ms | half padding, ms | speed-up | target | error |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, zeros, length in CASES:
        if arguments.only not in (case := f"{name}, {zeros}%, {BATCH}x{length}"):
            continue
        path, whole, padded = model_file(name, zeros, arguments.folder), batch(length, False), batch(length, True)
        module = sparsec.compile(path, arch=arguments.arch, threads=1, verify=False, skip_padding=True)
        calls = {"whole": partial(module.run, None, whole), "padded": partial(module.run, None, padded)}
        right = onnxruntime_session(path, 1).run(None, padded)[0] * padded["attention_mask"][..., None]
        error = np.abs(calls["padded"]()[0] - right).max() / np.abs(right).max()
        none, half = (1e3 * timing.median for timing in time_interleaved(calls, arguments.seconds).values())
        print(f"| {case} | {none:.3g} | {half:.3g} | {none / half:.2f} | {TARGET} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
