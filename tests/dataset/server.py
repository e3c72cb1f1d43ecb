import http.server
import threading

import pytest

from dynchain.dataset import _download


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        """Each path has a list of answers, whose last one repeats: bytes, a status, or (declared size, bytes)."""
        self.server.requests.append(self.path)
        answers = self.server.answers.get(self.path, [404])
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, int):
            return self.send_error(answer)
        size, body = answer if isinstance(answer, tuple) else (len(answer), answer)
        self.send_response(200)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server, with an empty dataset cache. Downloads from anywhere else fail the test."""
    monkeypatch.setenv("DYNCHAIN_DATASET_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_download, "_FIRST_PAUSE", 0)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        receive = _download._receive

        def receive_from_loopback(url, *arguments):
            assert url.startswith(server.url + "/")
            receive(url, *arguments)

        monkeypatch.setattr(_download, "_receive", receive_from_loopback)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()
