import sys
import tempfile

import numpy as np
import pyarrow
import pyarrow.parquet

from tests.modules import ROOT, assert_right, environment, run_program, small_feed, small_module


def test_batch_inference_on_a_local_cluster(tmp_path):
    module, feed = small_module(), small_feed(300)
    module.save(tmp_path / "model.sparsec")
    rows = pyarrow.table({"row": np.arange(300), "x": list(feed["x"]), "ids": feed["ids"]})
    pyarrow.parquet.write_table(rows, tmp_path / "in.parquet")
    paths = [tmp_path / name for name in ("model.sparsec", "in.parquet", "out")]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        variables = environment(RAY_TMPDIR=short, RAY_worker_niceness="0")  # or other tests starve the workers
        run_program(sys.executable, ROOT / "examples/ray_batch.py", *paths, "--workers", 2, env=variables)
    results = pyarrow.parquet.read_table(tmp_path / "out").sort_by("row")
    assert_right([np.float32(results[port.name].to_pylist()) for port in module.get_outputs()], feed)
