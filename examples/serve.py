"""Serve a module over HTTP. GET lists its inputs; POST takes them as JSON, by name, and answers with its outputs.

    python examples/serve.py model.sparsec --port 8000
    curl localhost:8000 -d '{"input_ids": [[101, 7592, 102]], "attention_mask": [[1, 1, 1]]}'

Each request has a thread, and all share one module. It has no authentication, so it listens on loopback only.
"""

import argparse
import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import sparsec

MOST_BYTES = 16 << 20


class Handler(BaseHTTPRequestHandler):
    module: sparsec.Module
    timeout = 30

    def do_GET(self) -> None:
        inputs = {port.name: {"type": port.dtype, "shape": port.shape} for port in self.module.get_inputs()}
        self.answer(HTTPStatus.OK, inputs)

    def do_POST(self) -> None:
        names = [port.name for port in self.module.get_outputs()]
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 < length <= MOST_BYTES:
                raise ValueError(f"the body must have from 1 to {MOST_BYTES} bytes")
            outputs = self.module.run(names, json.loads(self.rfile.read(length)))
        except (ValueError, RecursionError, sparsec.InputError) as error:
            self.answer(HTTPStatus.BAD_REQUEST, {"error": str(error)})
        except sparsec.SparsecError as error:
            self.answer(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": str(error)})
        else:
            self.answer(HTTPStatus.OK, {name: output.tolist() for name, output in zip(names, outputs, strict=True)})

    def answer(self, status: HTTPStatus, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("module")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    arguments = parser.parse_args()
    try:
        Handler.module = sparsec.load(arguments.module)
    except sparsec.SparsecError as error:
        sys.exit(str(error))
    with ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
