"""Answers lookups in OpenFeature's remote evaluation protocol (OFREP): requests, flags and errors."""

import json
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from xxhash import xxh3_64_hexdigest

from stream_rita.backends.redis.lookups import Question
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.fields import Refused, individual_of
from stream_rita.core.state.lookup import Arm
from stream_rita.serve.batching import BatchedLookups
from stream_rita.serve.requests import RequestError, authorise, body_of, json_answer, request_error_of

BODY_LIMIT_BYTES = 64 * 1024
_WANTED = 'Send {"context": {"targetingKey": INDIVIDUAL}}.'
# OpenFeature's nearest word for each of our reasons. For the others no arm was drawn, which it calls STATIC.
_REASONS = dict.fromkeys(("enrolled", "policy", "caliper", "holdout", "redrawn"), "SPLIT")
_REASONS |= {"override": "TARGETING_MATCH", "off": "DISABLED"}
_REASONS |= dict.fromkeys(("ineligible", "traffic", "removed"), "DEFAULT")


class _Metadata(msgspec.Struct, gc=False, omit_defaults=True, kw_only=True):
    period: int
    probability: float | None = None  # Left out, as OFREP's metadata has no null.
    reason: str


class _Flag(msgspec.Struct, gc=False):
    key: str
    value: str
    variant: str
    reason: str
    metadata: _Metadata


def _flag_of(key: str, arm: Arm) -> _Flag:
    name, metadata = str(arm), _Metadata(period=arm.period, probability=arm.probability, reason=arm.reason)
    return _Flag(key, name, name, _REASONS.get(arm.reason, "STATIC"), metadata)


class Flags:
    """OFREP's two endpoints. Each experiment is a flag, and its name is the flag's key."""

    def __init__(self, config: Config, lookups: BatchedLookups) -> None:
        self._lookups = lookups
        self._token = config.serve.token
        self.routes = [
            web.post("/ofrep/v1/evaluate/flags/{key:.*}", self._evaluate_one),
            web.post("/ofrep/v1/evaluate/flags", self._evaluate_all),
        ]

    async def _evaluate_one(self, request: web.Request) -> web.Response:
        key = request.match_info["key"]
        try:
            authorise(request, self._token)
            return json_answer((await self._flags(request, (key,)))[0])
        except RequestError as error:
            return error.response(key=key)

    async def _evaluate_all(self, request: web.Request) -> web.Response:
        try:
            authorise(request, self._token)
            body = msgspec.json.encode({"flags": await self._flags(request, None)})
        except RequestError as error:
            return error.response()
        etag = f'"{xxh3_64_hexdigest(body)}"'
        if etag in request.headers.get("If-None-Match", ""):
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers={"ETag": etag})
        return web.Response(body=body, content_type="application/json", headers={"ETag": etag})

    async def _flags(self, request: web.Request, keys: tuple[str] | None) -> list[_Flag]:
        remedy = "Send only targetingKey, and the attributes that experiments select by."
        context = _context_in(await body_of(request, BODY_LIMIT_BYTES, "INVALID_CONTEXT", remedy))
        try:
            arms = await self._lookups.arms(Question(_individual_in(context), keys, context))
            return list(map(_flag_of, arms, arms.values()))
        except Refused as refused:
            raise RequestError(HTTPStatus.NOT_FOUND, "FLAG_NOT_FOUND", str(refused)) from None
        except RitaError as error:
            raise request_error_of(error) from None


def _context_in(body: bytes) -> dict[str, Any]:
    try:
        # msgspec refuses half an emoji (a lone surrogate) anywhere in a document, and JavaScript sends one
        # whenever an app cuts a name short in the middle of a character.
        evaluation = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        raise RequestError(
            HTTPStatus.BAD_REQUEST, "PARSE_ERROR", f"The body is not JSON. {_WANTED}"
        ) from None
    if not (isinstance(evaluation, dict) and isinstance(context := evaluation.get("context"), dict | None)):
        raise RequestError(
            HTTPStatus.BAD_REQUEST, "INVALID_CONTEXT", f"The context is not an object. {_WANTED}"
        )
    return context or {}


def _individual_in(context: dict[str, Any]) -> str:
    if context.get("targetingKey") in (None, ""):
        raise RequestError(HTTPStatus.BAD_REQUEST, "TARGETING_KEY_MISSING", _WANTED)
    try:
        return individual_of(context["targetingKey"])
    except RitaError as error:
        raise RequestError(HTTPStatus.BAD_REQUEST, "INVALID_CONTEXT", f"{error} {_WANTED}") from None
