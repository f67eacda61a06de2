"""A server on the loopback whose answers a test writes."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """`answer` takes the handler, and gives a status, headers, and a body or its pieces. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (
                    ({"content-length": len(body)} if isinstance(body, bytes) else {}) | headers
                ).items():
                    self.send_header(name, value)
                self.end_headers()
                for piece in [] if self.command == "HEAD" else [body] if isinstance(body, bytes) else body:
                    self.wfile.write(piece)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
