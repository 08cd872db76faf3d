"""Fit the GPU cost model's prices to the results of the GPU bundle.

python -m benchmarks.gpu.fit results.json
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import nnls

from benchmarks.gpu.device.cases import format_from
from benchmarks.gpu.device.summary import RESULTS_VERSION, is_failure
from sparsec.costs.gpu import PRICES
from sparsec.costs.gpu_work import Problem, count_work, unit_of
from sparsec.formats.cuda import Load
from sparsec.schedules.cuda.layer import schedules_for

_PULL = 0.01  # towards the present prices, which settles those that the results say nothing about


def fit(results: dict[str, Any], present: dict[str, Any]) -> tuple[dict[str, Any], dict[str, float]]:
    """The new prices, and each unit's median relative error under them. Units with no results keep their prices."""
    rows = defaultdict(list)
    for record in results["records"]:
        if "format" in record and record.get("seconds") and not is_failure(record):
            schedules = schedules_for(format_from(record["format"]), wgmma=True)
            schedule = {each.name: each for each in schedules}[record["name"]]
            work = count_work(schedule, Load(**record["load"]), Problem(*record["shape"], record["tokens"]))
            rows[unit_of(schedule)].append({kind: count / (1e9 * record["seconds"]) for kind, count in work.items()})
    if not rows:
        raise ValueError("the results hold no timing of a kernel that gave the right answer")
    prices, errors = dict(present["nanoseconds"]), {}
    for unit, shares in rows.items():
        kinds, old = list(prices[unit]), np.array(list(prices[unit].values()))
        table = np.array([[share[kind] for kind in kinds] for share in shares]) * old
        factors, _ = nnls(np.vstack([table, _PULL * np.eye(len(old))]), np.r_[np.ones(len(table)), [_PULL] * len(old)])
        factors = np.maximum(factors, 1e-3)  # a price of zero could never be fitted again
        prices[unit] = {kind: float(f"{price:.3g}") for kind, price in zip(kinds, factors * old, strict=True)}
        errors[unit] = float(np.median(np.abs(table @ factors - 1)))
    return present | {"device": results["device"], "nanoseconds": prices}, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=PRICES, help="by default, the package's own prices")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_text())
        if results["version"] != RESULTS_VERSION:
            raise ValueError(f"they have version {results['version']}; run a bundle of this release")
        prices, errors = fit(results, json.loads(PRICES.read_text()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot fit to {arguments.results}: {error}")
    arguments.output.write_text(json.dumps(prices, indent=1) + "\n")
    for unit, error in errors.items():
        print(f"{unit}: median error {error:.0%}")


if __name__ == "__main__":
    main()
