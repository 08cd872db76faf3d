import numpy as np

from sparsec.schedules import tir
from tests.kernels import run_kernel


def test_a_loop_bound_keeps_the_value_that_a_register_had():
    with tir.function("marks", ()) as f:
        marks, length = f.pointer("marks"), f.integer("length")
        place = tir.Register(length)
        start = tir.let(place.get())
        place.add(length)
        with tir.loop(start, start + length) as at:
            marks[at] = tir.splat(1.0, 1)
    result = np.zeros(8, np.float32)
    run_kernel(f.built)(result, 2)
    assert result.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
