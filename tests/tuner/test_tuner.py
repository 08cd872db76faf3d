import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from tvm import rpc

import sparsec
from sparsec import compiler, hardware, progress
from sparsec.errors import OptionError, SparsecWarning
from sparsec.options import Options
from sparsec.tuner import search
from sparsec.tuner.records import Record
from tests.graphs import Graph, assert_matches_onnxruntime

FEATURES = 96


def stack(layers=2, tokens=64):
    """Its layers have the same pattern, so they are of one kind."""
    g = Graph()
    x, weight = g.input("x", [tokens, FEATURES]), g.weight(FEATURES, FEATURES, 0.8)
    for number in range(layers):
        x = g.op("Tanh", g.op("MatMul", x, weight * (1 + number)))
    return g.model(x), {"x": g.random(tokens, FEATURES)}


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsec.tuner.records.cache_root", lambda: tmp_path)
    return tmp_path / "tuning"


@pytest.fixture
def pretended(monkeypatch):
    """Builds nothing, and makes CSR the fastest, which no prediction does. Lists the formats that were tried."""
    tried = []

    def load(_machine, format, _feed):
        tried.append(format)
        return lambda runs, _evicted: [1e-6 if format.name == "csr" else 1e-3] * runs

    monkeypatch.setattr(search, "_MOST_CONTENDERS", 99)
    monkeypatch.setattr(search, "build_trial", lambda _task, offer, *_: offer.format)
    monkeypatch.setattr("sparsec.tuner.machines.ThisMachine.load", load)
    return tried


def tuned(model, **options):
    return compiler.plan(model, Options(tune=True, **options)).layers


def test_a_tuned_module_is_right_and_says_that_it_was_measured(records):
    stages = set()
    with progress.listening(lambda stage, _done, total: stages.add((stage, total))):
        module = assert_matches_onnxruntime(*stack(), tune=True)
    assert all("measured" in layer.reason for layer in module.layers)
    assert ("tuning", 2) in stages
    (record,) = records.iterdir()
    assert len(json.loads(record.read_text())["seconds"]) > 2


def test_a_convolution_is_tuned_too():
    g = Graph()
    weight = g.weight(8 * 9, 16, 0.8).T.reshape(16, 8, 3, 3)
    model = g.model(g.op("Conv", g.input("x", ["batch", 8, 12, 12]), weight, pads=[1] * 4))
    module = assert_matches_onnxruntime(model, {"x": g.random(2, 8, 12, 12)}, tune=True)
    assert "measured" in module.layers[0].reason


def test_measurements_overrule_predictions_and_are_reused(pretended):
    model, _ = stack(layers=3)
    assert [layer.format for layer in tuned(model)] == ["csr"] * 3
    assert len(pretended) == len(set(pretended))
    pretended.clear()
    assert [layer.format for layer in tuned(model)] == ["csr"] * 3
    assert not pretended
    tuned(stack(tokens=128)[0])
    assert pretended


def test_a_forced_format_only_has_its_schedule_tuned(pretended):
    assert {layer.format for layer in tuned(stack()[0], format="sell")} == {"sell"}
    assert {format.name for format in pretended} == {"sell"}
    assert len({format.tile for format in pretended}) > 2


def test_when_the_budget_is_spent_the_prediction_stands(pretended, records):
    assert all("predicted" in layer.reason for layer in tuned(stack()[0], tune_budget=1e-9))
    assert not pretended
    assert not records.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda _: "[]",
        lambda text: text.replace("1e-06", "-1"),
        lambda text: text.replace("1e-06", "null"),
        lambda text: text.replace("Linear", "Other"),
    ],
)
def test_a_damaged_record_is_skipped_with_a_warning_and_replaced(pretended, records, damage):
    model, _ = stack()
    tuned(model)
    (record,) = records.iterdir()
    whole = record.read_text()
    record.write_text(damage(whole))
    with pytest.warns(SparsecWarning, match="damaged tuning record"):
        assert tuned(model)[0].format == "csr"
    assert record.read_text() == whole


def test_a_record_of_another_version_or_machine_is_not_used(records):
    record = Record("one", "layer")
    record.write({"dense": 1.0})
    assert (record.read(), Record("another", "layer").read()) == ({"dense": 1.0}, {})
    record.path.write_text(record.path.read_text().replace('"version": 1', '"version": 2'))
    assert record.read() == {}


@pytest.mark.filterwarnings("error")
def test_readers_see_whole_records_while_others_write(records):
    record = Record("machine", "layer")

    def work(number):
        record.write(dict.fromkeys(map(str, range(200)), number))
        return record.read()

    with ThreadPoolExecutor(4) as pool:
        assert all(len(seen) == 200 and len(set(seen.values())) == 1 for seen in pool.map(work, range(1, 60)))
    assert list(records.iterdir()) == [record.path]


def test_an_interruption_leaves_the_old_record(records, monkeypatch):
    record = Record("machine", "layer")
    record.write({"dense": 1.0})

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pathlib.Path.replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        record.write({"dense": 2.0})
    assert (record.read(), list(records.iterdir())) == ({"dense": 1.0}, [record.path])


def test_code_for_another_machine_is_not_run(pretended):
    foreign = next(cpu.arch for cpu in hardware.CPUS.values() if cpu.triple != hardware.host_triple())
    with pytest.warns(SparsecWarning, match="predicted, not tuned"):
        tuned(stack()[0], arch=foreign)
    assert not pretended


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_measuring_through_an_rpc_server(monkeypatch):
    port = free_port()
    server = rpc.Server("127.0.0.1", port, port + 1, silent=True)
    monkeypatch.setattr("sparsec.tuner.machines.ThisMachine", None)
    try:
        (layer,) = tuned(stack(layers=1)[0], rpc=f"127.0.0.1:{server.port}")
    finally:
        server.terminate()
    measured = [candidate.seconds for candidate in layer.candidates if candidate.measured]
    assert len(measured) > 1
    assert all(0 < seconds < 1 for seconds in measured)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(OptionError, match="host:port"):
        sparsec.compile(stack()[0], tune=True, rpc=address)


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as silent:  # bound and not listening, so the port is ours and refuses
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(OptionError, match=f"cannot connect to the RPC server {address}"):
            sparsec.compile(stack()[0], tune=True, rpc=address)
