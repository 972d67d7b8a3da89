"""The setup page's HTTP application and access control.

The page displays fingerprints, and any site open in the technician's browser can reach loopback,
so requests are checked for both origin and session key.
"""

import secrets
import threading
from collections.abc import Callable
from typing import Annotated
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from msgspec import Meta, Struct
from werkzeug.exceptions import HTTPException

from raspireader_pad.errors import PadError
from raspireader_pad.setup.routes import build_json_response, parse_body, register_api_routes
from raspireader_pad.setup.target import render_target_pdf
from raspireader_pad.setup.web_controller import WebController

MAX_REQUEST_BYTES = 4096
_LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
_PUBLIC_ENDPOINTS = {"get_index_page", "static", "create_session"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",  # keeps fingerprints out of the browser's disk cache
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _SessionBody(Struct):
    token: Annotated[str, Meta(pattern=r"\A[\w-]*\Z")]


class Authenticator:
    """Exchanges a single-use token for a session key, which invalidates the previous key.

    `on_new_token` receives each replacement token. The key is sent in the Authorization header,
    because a cookie would be sent to every port of localhost.
    """

    def __init__(self, on_new_token: Callable[[str], None]) -> None:
        self._on_new_token = on_new_token
        self._lock = threading.Lock()
        self._session_key = secrets.token_urlsafe(24)
        self.token = secrets.token_urlsafe(18)

    def exchange_token(self, token: str) -> str:
        with self._lock:
            if not _matches_secret(token, self.token):
                abort(401, "This link has been used, or is incomplete. Open the newest one in the terminal.")
            self._session_key, self.token = secrets.token_urlsafe(24), secrets.token_urlsafe(18)
            self._on_new_token(self.token)
            return self._session_key

    def require_session(self) -> None:
        if not _matches_secret(request.headers.get("Authorization", ""), f"Bearer {self._session_key}"):
            abort(401, "You are not signed in. Open the newest link in the terminal where setup runs.")


def create_app(controller: WebController, authenticator: Authenticator) -> Flask:
    app = Flask(__name__, static_folder="page", static_url_path="")
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    _register_request_hooks(app, authenticator)
    register_api_routes(app, controller)

    @app.get("/")
    def get_index_page() -> Response:
        return app.send_static_file("index.html")

    @app.post("/session")
    def create_session() -> Response:
        key = authenticator.exchange_token(parse_body(_SessionBody).token)
        controller.reader.cancel_capture("a new link replaced its page")
        return build_json_response({"key": key})

    @app.get("/target.pdf")
    def get_target_pdf() -> Response:
        return Response(render_target_pdf(), mimetype="application/pdf")

    return app


def _register_request_hooks(app: Flask, authenticator: Authenticator) -> None:
    @app.before_request
    def authorize_request() -> None:
        _require_local_origin()
        if request.endpoint not in _PUBLIC_ENDPOINTS:
            authenticator.require_session()

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Response:
        return build_json_response({"error": error.description}, error.code or 500)

    @app.errorhandler(OSError)
    @app.errorhandler(PadError)
    def handle_application_error(error: Exception) -> Response:
        return build_json_response({"error": str(error)}, 409)


def _require_local_origin() -> None:
    """Reject cross-origin requests and DNS rebinding. Any port is accepted, as a tunnel may change it."""
    try:
        is_loopback = urlsplit(request.host_url).hostname in _LOOPBACK_HOSTS
    except ValueError:
        is_loopback = False
    if not is_loopback or request.origin not in (None, f"http://{request.host}"):
        abort(403, "Only same-origin requests to localhost are accepted.")


def _matches_secret(candidate: str, secret: str) -> bool:
    return secrets.compare_digest(candidate.encode(), secret.encode())
