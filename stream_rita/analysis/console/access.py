"""Who may see the console, and what a browser may do with its pages."""

import hmac
import socket
from contextlib import suppress
from ipaddress import ip_address

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler, Middleware
from pydantic import SecretStr

from stream_rita.core.errors import RitaError
from stream_rita.runtime.http import listen

PROBES = ("/healthz", "/readyz")
_SET_A_PASSWORD = "Set STREAM_RITA_CONSOLE__PASSWORD"
_HEADERS = {
    # Plotly writes styles into the page. It needs no inline script.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def listen_safely(host: str, port: int, password: SecretStr | None) -> socket.socket:
    listener = listen(host, port)
    if password is None and not _is_loopback(listener.getsockname()[0]):
        listener.close()
        raise RitaError(
            f"The console shows individuals, so it needs a password to listen on {host or 'every address'}. "
            f"{_SET_A_PASSWORD}, or listen on 127.0.0.1."
        )
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def gate(password: SecretStr | None) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in PROBES:
            if password is not None:
                _check_password(request, password)
            elif not _is_for_loopback(request):
                # Any site could point its own name at 127.0.0.1, and read the pages through a browser here.
                raise web.HTTPForbidden(
                    text=f"Without a password, the console answers only as localhost. {_SET_A_PASSWORD}.\n"
                )
        return await handler(request)

    return check


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


def _check_password(request: web.Request, password: SecretStr) -> None:
    with suppress(ValueError):
        given = BasicAuth.decode(request.headers.get("Authorization", ""), "utf-8").password
        if hmac.compare_digest(given.encode(), password.get_secret_value().encode()):
            return
    raise web.HTTPUnauthorized(
        text="Sign in with any name, and the console's password.\n",
        headers={"WWW-Authenticate": 'Basic realm="stream-rita", charset="UTF-8"'},
    )


def _is_for_loopback(request: web.Request) -> bool:
    try:
        return request.url.host == "localhost" or _is_loopback(request.url.host or "")
    except ValueError:  # The host is some other name, or no name at all.
        return False


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback
