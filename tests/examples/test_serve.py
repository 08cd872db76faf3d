import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest

from tests.modules import ROOT, assert_right, environment, small_feed, small_module


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    small_module().save(folder)
    command = [sys.executable, ROOT / "examples/serve.py", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as server:

        def ask(method, body=None):
            with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
                connection.request(method, "/", body)
                response = connection.getresponse()
                return response.status, json.load(response)

        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            yield ask
        finally:
            server.kill()


def test_it_lists_its_inputs(ask):
    assert ask("GET")[1]["ids"] == {"type": "int64", "shape": ["batch"]}


def test_requests_at_once_get_their_own_answers(ask):
    def check(batch):
        feed = small_feed(batch)
        status, outputs = ask("POST", json.dumps({name: array.tolist() for name, array in feed.items()}))
        assert status == 200
        assert_right([np.float32(output) for output in outputs.values()], feed)

    with ThreadPoolExecutor(4) as clients:
        list(clients.map(check, range(1, 13)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "must have"),
        ("{", "Expecting"),
        ("[]", "must be a dict"),
        ('{"x": [[1]]}', "missing input 'ids'"),
        (json.dumps({"x": [[0] * 48], "ids": [12345]}), "12345"),
    ],
    ids=["empty", "broken", "list", "missing", "out of range"],
)
def test_a_bad_request_is_told_why(ask, body, words):
    status, document = ask("POST", body)
    assert status == 400
    assert words in document["error"]
