import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def isolate_caches_and_network(tmp_path_factory, monkeypatch):
    """Redirect the dataset caches to a temporary directory, and fail any lookup of a non-loopback host."""
    cache_directory = tmp_path_factory.mktemp("caches")
    monkeypatch.setenv("D4RL_DATASET_DIR", str(cache_directory / "d4rl"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(cache_directory / "minari"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("ANTIEXPLORE_D4RL_MIRROR", raising=False)
    monkeypatch.delenv("MINARI_REMOTE", raising=False)
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A test tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture
def serve():
    """A function that starts a loopback HTTP server with a request callback, and returns its URL."""
    servers = []

    def start_server(handle_request):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                handle_request(self)

            do_HEAD = do_GET

            def reply(self, body=b"", status=200, **headers):
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    if value is not None:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def arrays():
    """Twelve steps that fit Pendulum-v1: a terminal at row 3, and timeouts at rows 7 and 11."""
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((13, 3), dtype=np.float32)
    next_observations = observations[1:].copy()
    next_observations[[3, 7]] += 1
    return {
        "observations": observations[:-1],
        "actions": rng.uniform(-2, 2, (12, 1)).astype(np.float32),
        "rewards": np.arange(12, dtype=np.float32),
        "next_observations": next_observations,
        "terminals": np.arange(12) == 3,
        "timeouts": np.isin(np.arange(12), [7, 11]),
    }
