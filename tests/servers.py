"""Chat-completions servers on loopback: one that answers from a script, and `marl-llm serve`."""

import contextlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SEEDED = """
import random, secrets
from marl_llm.cli import main
secrets.randbits = random.Random(0).getrandbits
main()
"""


def completion(content):
    return {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}


@contextlib.contextmanager
def chat_server(answer):
    """Yields the URL and the requests.

    `answer(request)` gives a text, an HTTP status, None to hang, or a status with a body and headers.
    """
    requests, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(
                request
                | {"path": self.path, "key": self.headers["Authorization"], "headers": str(self.headers)}
            )
            if (given := answer(request)) is None:
                closing.wait(20)
                return
            if not isinstance(given, tuple):
                given = given if isinstance(given, int) else 200, completion(given), {}
            body = json.dumps(given[1]).encode()
            self.send_response(given[0])
            for header in given[2].items():
                self.send_header(*header)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            closing.set()
            server.shutdown()


@contextlib.contextmanager
def served(*arguments, seeded=False):
    """Yields the URL of `marl-llm serve` with these arguments. If `seeded`, its draws repeat."""
    start = ("-c", SEEDED) if seeded else ("-m", "marl_llm")
    command = [sys.executable, *start, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url
            yield url
        finally:
            process.terminate()
