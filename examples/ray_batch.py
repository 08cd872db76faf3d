"""Run a module over Parquet files with Ray Data. Each row is one sample, with a column for each of the inputs.

    pip install "ray[data]"
    python examples/ray_batch.py model.sparsec inputs/ outputs/ --workers 8

The outputs join the rows as new columns. With --address it uses a running cluster, whose machines need sparsec.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import sparsec

Batch = dict[str, np.ndarray]


class Predictor:
    """One for each worker. Those on one machine read the same copy of the weights, in Ray's object store."""

    def __init__(self, reference: object) -> None:
        import ray

        self.module = ray.get(reference)

    def __call__(self, batch: Batch) -> Batch:
        feed = {port.name: np.stack(batch[port.name]) for port in self.module.get_inputs()}
        names = [port.name for port in self.module.get_outputs()]
        return batch | dict(zip(names, self.module.run(names, feed), strict=True))


@contextmanager
def local_cluster(cores: int) -> Iterator[None]:
    """On the loopback address, with no dashboard, and telling nobody. Ray reads some of this as it is imported."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services where it is, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray

        with ray.init("local", num_cpus=cores, include_dashboard=False, object_store_memory=1 << 30):
            yield


def predict(module: sparsec.Module, source: str, destination: str, workers: int, batch_size: int) -> None:
    import ray

    ray.data.read_parquet(source).map_batches(
        Predictor,
        fn_constructor_args=[ray.put(module)],
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=module.threads,
        batch_size=batch_size,
    ).write_parquet(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("module")
    parser.add_argument("source")
    parser.add_argument("destination")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--address", help="of a running Ray cluster")
    arguments = parser.parse_args()
    try:
        module = sparsec.load(arguments.module, threads=1)
    except sparsec.SparsecError as error:
        sys.exit(str(error))
    if arguments.address:
        import ray

        cluster = ray.init(arguments.address)
    else:
        cluster = local_cluster(arguments.workers + 1)  # one more reads and writes
    with cluster:
        predict(module, arguments.source, arguments.destination, arguments.workers, arguments.batch_size)


if __name__ == "__main__":
    main()
