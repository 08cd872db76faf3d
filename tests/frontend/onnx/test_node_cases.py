"""A seeded sample of ONNX's node tests. `python -m tests.node_cases` runs them all."""

import random
from dataclasses import replace

from tests.node_cases import PASSED, REFUSED, WRONG, all_cases, judge
from tests.operators_page import PAGE, implemented

# TVM's own importer answers these wrongly, and with no error.
ONCE_WRONG = [
    "test_resize_downsample_scales_linear",
    "test_convtranspose_output_shape",
    "test_averagepool_2d_dilations",
    "test_layer_normalization_3d_axis1_epsilon",
]


def test_a_sample_is_never_wrong_and_mostly_passes():
    cases = all_cases()
    verdicts = {name: judge(cases[name]) for name in random.Random(0).sample(sorted(cases), 24)}
    assert {name: detail for name, (verdict, detail) in verdicts.items() if verdict not in (PASSED, REFUSED)} == {}
    assert sum(verdict == PASSED for verdict, _ in verdicts.values()) >= 17


def test_cases_that_other_importers_get_wrong():
    assert [judge(all_cases()[name]) for name in ONCE_WRONG] == [(PASSED, "")] * len(ONCE_WRONG)


def test_the_judge_notices_a_wrong_answer():
    assert judge(replace(all_cases()["test_abs"], data_sets=all_cases()["test_neg"].data_sets))[0] == WRONG


def test_the_operators_page_is_current():
    assert implemented() in PAGE.read_text(), "run `python -m tests.operators_page`"
