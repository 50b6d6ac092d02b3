"""A web server on loopback that serves a folder, and counts what it sends."""

import contextlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        body = self._answer()
        self.server.sent.append(len(body))
        self.wfile.write(body)

    def _answer(self):
        path = self.server.folder / self.path.partition("?")[0].lstrip("/")
        status, headers, body = 404, {}, b""
        if self.server.failures:
            status = self.server.failures.pop()
        elif path.is_file():
            status, headers, body = 200, {"ETag": f'"{path.stat().st_mtime_ns}"'}, path.read_bytes()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and self.server.serves_ranges:
                headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(body)}"
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def web_server(folder):
    """It has `url`, the sizes of the bodies `sent`, and statuses, `failures`, to answer with first."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as server:
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        server.handle_error = lambda *_: None  # clients hang up
        server.folder, server.sent, server.failures, server.serves_ranges = folder, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
