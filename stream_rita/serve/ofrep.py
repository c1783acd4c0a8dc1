"""Answers lookups in OpenFeature's remote evaluation protocol (OFREP): requests, flags and errors."""

import asyncio
import hmac
import json
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from xxhash import xxh3_64_hexdigest

from stream_rita.backends.redis.lookups import Question
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.fields import Refused, individual_of
from stream_rita.core.state.lookup import Arm
from stream_rita.serve.reader import Reader

BODY_LIMIT_BYTES = 64 * 1024
BODY_TIMEOUT_S = 10.0
_WANTED = 'Send {"context": {"targetingKey": INDIVIDUAL}}.'
# OpenFeature's nearest word for each of our reasons. For the others no arm was drawn, which it calls STATIC.
_REASONS = dict.fromkeys(("enrolled", "policy", "caliper", "holdout", "redrawn"), "SPLIT")
_REASONS |= {"override": "TARGETING_MATCH", "off": "DISABLED"}
_REASONS |= dict.fromkeys(("ineligible", "traffic", "removed"), "DEFAULT")


def flag_of(key: str, arm: Arm) -> dict[str, Any]:
    """The answer to a lookup."""
    metadata = {"period": arm.period, "probability": arm.probability, "reason": arm.reason}
    if arm.probability is None:  # OFREP's metadata has no null.
        del metadata["probability"]
    return {
        "key": key,
        "value": str(arm),
        "variant": str(arm),
        "reason": _REASONS.get(arm.reason, "STATIC"),
        "metadata": metadata,
    }


class _Refusal(Exception):
    """Holds the status of a failed request, with OFREP's `errorCode` and `errorDetails`."""

    def __init__(self, status: HTTPStatus, code: str, details: str) -> None:
        self.status, self.code, self.details = status, code, details

    def response(self, **more: str) -> web.Response:
        response = _json({**more, "errorCode": self.code, "errorDetails": self.details}, self.status)
        if self.status == HTTPStatus.UNAUTHORIZED:
            response.headers["WWW-Authenticate"] = "Bearer"
        elif self.status == HTTPStatus.SERVICE_UNAVAILABLE:
            response.headers["Retry-After"] = "1"
        return response


class Flags:
    """OFREP's two endpoints. Each experiment is a flag, and its name is the flag's key."""

    def __init__(self, config: Config, reader: Reader) -> None:
        self._reader = reader
        self._token = config.serve.token.get_secret_value().encode() if config.serve.token else None
        self.routes = [
            web.post("/ofrep/v1/evaluate/flags/{key:.*}", self._evaluate_one),
            web.post("/ofrep/v1/evaluate/flags", self._evaluate_all),
        ]

    async def _evaluate_one(self, request: web.Request) -> web.Response:
        key = request.match_info["key"]
        try:
            self._authorise(request)
            return _json((await self._flags(request, [key]))[0])
        except _Refusal as refusal:
            return refusal.response(key=key)

    async def _evaluate_all(self, request: web.Request) -> web.Response:
        try:
            self._authorise(request)
            body = msgspec.json.encode({"flags": await self._flags(request, None)})
        except _Refusal as refusal:
            return refusal.response()
        etag = f'"{xxh3_64_hexdigest(body)}"'
        if etag in request.headers.get("If-None-Match", ""):
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers={"ETag": etag})
        return web.Response(body=body, content_type="application/json", headers={"ETag": etag})

    def _authorise(self, request: web.Request) -> None:
        if self._token is not None:
            header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
            scheme, _, given = header.partition(b" ")
            if not (hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer"):
                raise _Refusal(HTTPStatus.UNAUTHORIZED, "GENERAL", "Send `Authorization: Bearer TOKEN`.")

    async def _flags(self, request: web.Request, keys: list[str] | None) -> list[dict[str, Any]]:
        context = _context_in(await _body_of(request))
        try:
            arms = await self._reader.arms(Question(_individual_in(context), keys, context))
            return [flag_of(key, arm) for key, arm in arms.items()]
        except Refused as refused:
            raise _Refusal(HTTPStatus.NOT_FOUND, "FLAG_NOT_FOUND", str(refused)) from None
        except Unavailable as error:
            raise _Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "GENERAL", str(error)) from None
        except RitaError as error:
            raise _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "GENERAL", str(error)) from None


async def _body_of(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        details = f"The request is over {BODY_LIMIT_BYTES} bytes. Only targetingKey is needed."
        raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "INVALID_CONTEXT", details) from None
    except (OSError, web.RequestPayloadError):  # OSError covers both the timeout and a lost connection.
        raise _Refusal(HTTPStatus.REQUEST_TIMEOUT, "GENERAL", "The request's body did not arrive.") from None


def _context_in(body: bytes) -> dict[str, Any]:
    try:
        # msgspec refuses half an emoji (a lone surrogate) anywhere in a document, and JavaScript sends one
        # whenever an app cuts a name short in the middle of a character.
        evaluation = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "PARSE_ERROR", f"The body is not JSON. {_WANTED}") from None
    if not (isinstance(evaluation, dict) and isinstance(context := evaluation.get("context"), dict | None)):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "INVALID_CONTEXT", f"The context is not an object. {_WANTED}")
    return context or {}


def _individual_in(context: dict[str, Any]) -> str:
    if context.get("targetingKey") in (None, ""):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "TARGETING_KEY_MISSING", _WANTED)
    try:
        return individual_of(context["targetingKey"])
    except RitaError as error:
        raise _Refusal(HTTPStatus.BAD_REQUEST, "INVALID_CONTEXT", f"{error} {_WANTED}") from None


def _json(body: dict[str, Any], status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
