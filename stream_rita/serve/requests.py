"""Checks a request's token, reads its body and builds its JSON answer, for both lookups and events."""

import asyncio
import hmac
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from pydantic import SecretStr

from stream_rita.core.errors import RitaError, Unavailable

BODY_TIMEOUT_S = 10.0


class RequestError(Exception):
    """Holds the status of a failed request, with an `errorCode` and `errorDetails` as OFREP has them."""

    def __init__(self, status: HTTPStatus, code: str, details: str) -> None:
        self.status, self.code, self.details = status, code, details

    def response(self, **more: str) -> web.Response:
        response = json_answer({**more, "errorCode": self.code, "errorDetails": self.details}, self.status)
        if self.status == HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        elif self.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
            response.headers["Retry-After"] = "1"
        return response


def request_error_of(error: RitaError) -> RequestError:
    temporary = isinstance(error, Unavailable)
    status = HTTPStatus.SERVICE_UNAVAILABLE if temporary else HTTPStatus.INTERNAL_SERVER_ERROR
    return RequestError(status, "GENERAL", str(error))


def authorise(request: web.Request, token: SecretStr | None) -> None:
    if token is not None:
        header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        scheme, _, given = header.partition(b" ")
        matches = hmac.compare_digest(given.strip(), token.get_secret_value().encode())
        if not (matches and scheme.lower() == b"bearer"):
            raise RequestError(HTTPStatus.UNAUTHORIZED, "GENERAL", "Send `Authorization: Bearer TOKEN`.")


async def body_of(request: web.Request, limit_bytes: int, code: str, remedy: str) -> bytes:
    """`code` and `remedy` are for a body over the limit."""
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while max(request.content_length or 0, len(body)) <= limit_bytes:
                if not (chunk := await request.content.readany()):
                    return bytes(body)
                body += chunk
    except (OSError, web.RequestPayloadError):  # OSError covers both the timeout and a lost connection.
        raise RequestError(
            HTTPStatus.REQUEST_TIMEOUT, "GENERAL", "The request's body did not arrive."
        ) from None
    raise RequestError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code, f"The body is over {limit_bytes} bytes. {remedy}"
    )


def json_answer(body: Any, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
