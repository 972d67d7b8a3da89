"""An HTTP server for Prometheus metrics, with bounded threads and connections."""

import socket
import threading
from contextlib import suppress
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

MAX_CONNECTIONS = 16
IDLE_TIMEOUT_S = 5.0


class MetricsServer(ThreadingHTTPServer):
    """Closes the oldest connection beyond `MAX_CONNECTIONS`, so that idle ones cannot block a scrape."""

    request_queue_size = 128

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._connections: list[socket.socket] = []
        self._lock = threading.Lock()
        super().__init__(address, MetricsHandler.factory(registry))  # type: ignore[arg-type]
        threading.Thread(target=self.serve_forever, args=(0.25,), name="metrics", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(IDLE_TIMEOUT_S)
        with self._lock:
            self._connections.append(request)
            if len(self._connections) > MAX_CONNECTIONS:
                with suppress(OSError):
                    self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._lock, suppress(ValueError):
            self._connections.remove(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log nothing: a client that disconnects must not be able to fill the journal."""
