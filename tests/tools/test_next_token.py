import csv

import onnx
import pytest

import sparsec
from sparsec.cli import main
from sparsec.compiler import compile_model
from sparsec.options import Options
from tests.decoders import HEADS, SIZE, built_decoder, compiled
from tests.modules import small_model

pytestmark = pytest.mark.filterwarnings("ignore:the times vary")


def test_the_builders_file_is_verified_without_inputs():
    report = compile_model(built_decoder(4), Options()).report
    assert not report.skipped
    assert "accuracy_level 4" in report.reference
    assert {shapes["past_key_values.0.key"][3] for shapes in report.shapes} == {SIZE}


def test_analyze_predicts_the_next_token_only_of_a_decoder():
    analysis = sparsec.analyze(built_decoder())
    token = analysis.next_token
    assert (token.context, token.cache_bytes) == (128, 2 * 128 * HEADS * SIZE * 4)
    assert 1 / token.tokens_per_second == pytest.approx(token.seconds)
    assert analysis.seconds / 128 < token.seconds < analysis.seconds
    assert sparsec.analyze(small_model()).next_token is None


def test_benchmark_times_the_next_token_beside_onnxruntime(tmp_path):
    arguments = {"threads": 1, "seconds": 0.05, "memory": False, "csv": tmp_path / "cases.csv"}
    (case,) = sparsec.benchmark(built_decoder(), compiled(built_decoder), **arguments).cases
    token = case.next_token
    assert token.context == 128
    assert token.speedup == pytest.approx(token.tokens_per_second / token.onnxruntime_tokens_per_second)
    (row,) = csv.DictReader((tmp_path / "cases.csv").read_text().splitlines())
    assert float(row["next_token_sparsec_median"]) == token.sparsec.median


@pytest.mark.parametrize("command", ["analyze", "profile", "benchmark"])
def test_each_command_tells_the_prompt_from_the_next_token(command, tmp_path, capsys):
    onnx.save(built_decoder(), tmp_path / "model.onnx")
    brief = {"profile": ["--seconds", "0.05"], "benchmark": ["--seconds", "0.05", "--no-memory"]}.get(command, [])
    assert main([command, str(tmp_path / "model.onnx"), *brief]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "he prompt" in said
    assert "The next token, after 128" in said
    assert "tokens a second" in said or "tokens/s" in said
