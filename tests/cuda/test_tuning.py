"""Tuning for a GPU. The emulator's clock counts threads, so the winner is known."""

import socket

import pytest
from tvm import rpc

import sparsec
from sparsec import compiler
from sparsec.options import Options
from tests.graphs import Graph


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsec.tuner.records.cache_root", lambda: tmp_path)
    monkeypatch.setattr("sparsec.tuner.search._MOST_CONTENDERS", 3)
    g = Graph()
    return g.model(g.linear(g.input("x", [1, 64]), 64, 48))


def assert_tuned(model, **options):
    (layer,) = compiler.plan(model, Options(target="cuda", tune=True, tune_budget=600, **options)).layers
    measured = [candidate for candidate in layer.candidates if candidate.measured]
    assert {candidate.format for candidate in measured} >= {"csr", "dense"}
    assert layer.format == min(measured, key=lambda candidate: candidate.seconds).format
    assert "measured" in layer.reason
    assert all(round(candidate.seconds * 1e6) % 32 == 0 for candidate in measured)  # whole warps


def test_on_this_machine(emulator, model):
    assert_tuned(model)


def test_through_an_rpc_server(emulator, model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = rpc.Server("127.0.0.1", port, port + 1, silent=True)
    try:
        assert_tuned(model, rpc=f"127.0.0.1:{server.port}")
    finally:
        server.terminate()


def test_with_no_gpu_the_predictions_stand(emulator, model, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSEC_CUDA_DRIVER", str(tmp_path / "none"))
    with pytest.warns(sparsec.SparsecWarning, match="predicted, not tuned"):
        (layer,) = compiler.plan(model, Options(target="cuda", tune=True)).layers
    assert "predicted" in layer.reason
