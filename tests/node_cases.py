"""ONNX's own node tests. `python -m tests.node_cases [PATTERN...]` runs them all, and fails on a wrong answer."""

import argparse
import fnmatch
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import sparsec
from sparsec.frontend.onnx import randomness

PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "wrong", "crashed"

_USUAL_ATOL = 1e-7
# Expected values of half-precision cases were rounded at every step, and sparsec rounds once.
_LEAST_TOLERANCES = {"float16": (4e-3, 1e-3), "bfloat16": (3e-2, 8e-3)}


@cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def judge(case):
    """The verdict, and what explains it."""
    names = [port.name for port in case.model.graph.input]
    # A few cases allow no absolute error, which holds for the operator but not for its spelled-out formula.
    atol = max(case.atol, _USUAL_ATOL) if "_expanded" in case.name else case.atol
    is_random = any(node.op_type in randomness.OPERATORS for node in case.model.graph.node)
    is_fourier = any(node.op_type in ("DFT", "STFT") for node in case.model.graph.node)
    try:
        module = sparsec.compile(case.model, verify=False, threads=1)
        for inputs, outputs in case.data_sets:
            results = module.run(None, dict(zip(names, map(_array, inputs), strict=True)))
            for got, right in zip(results, map(_array, outputs), strict=True):
                if is_random:  # the expected values are one draw of numpy's generator
                    got = right if (got.dtype, got.shape) == (right.dtype, right.shape) else got
                if is_fourier:  # an exact zero is expected where terms in the hundreds cancel
                    atol = _USUAL_ATOL * np.abs(right).max()
                if difference := _difference(got, right, case.rtol, atol):
                    return WRONG, difference
    except sparsec.SparsecError as error:
        return CRASHED if "fault in sparsec" in str(error) else REFUSED, " ".join(str(error).split())
    except Exception as error:
        return CRASHED, repr(error)
    return PASSED, ""


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _difference(got, right, rtol, atol):
    if (got.dtype, got.shape) != (right.dtype, right.shape):
        return f"{got.dtype}{list(got.shape)}, not {right.dtype}{list(right.shape)}"
    if right.dtype.kind in "biu":
        agree = got == right
    else:
        rtol, atol = np.maximum((rtol, atol), _LEAST_TOLERANCES.get(right.dtype.name, 0))
        agree = np.isclose(got.astype(np.float64), right.astype(np.float64), rtol, atol, equal_nan=True)
    return "" if agree.all() else f"{got[~agree][:4]}, not {right[~agree][:4]}, in {(~agree).sum()} of {agree.size}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs on the names, such as 'test_resize*'")
    parser.add_argument("--refusals", action="store_true", help="print each refusal too")
    arguments = parser.parse_args()
    counts = Counter()
    for name, case in all_cases().items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            verdict, detail = judge(case)
            counts[verdict] += 1
            if verdict in (WRONG, CRASHED) or (verdict == REFUSED and arguments.refusals):
                print(f"{verdict}: {name}: {detail}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in (PASSED, REFUSED, WRONG, CRASHED)))
    return 1 if counts[WRONG] or counts[CRASHED] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
