"""Serves arms over OpenFeature's remote evaluation protocol (OFREP), from Redis alone."""

import asyncio
import hmac
import socket
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any

import msgspec
import structlog
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from xxhash import xxh3_64_hexdigest

from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.lookups import Lookups
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.state.lookup import Arm, individual_of

BODY_LIMIT_BYTES = 64 * 1024
REQUEST_LIMIT_BYTES = 4 * BODY_LIMIT_BYTES  # With its head.
BODY_TIMEOUT_S = 10.0
REDIS_TIMEOUT_S = 1.0
ANSWER_TIMEOUT_S = 2.0  # Also covers what no socket timeout does, such as a hung name lookup.
# OpenFeature has only a few words. In every other case nothing was drawn, and the arm stands.
_REASONS = dict.fromkeys(("enrolled", "policy", "caliper", "holdout"), "SPLIT")
_REASONS["override"] = "TARGETING_MATCH"

logger = structlog.get_logger()


class _Context(msgspec.Struct, rename="camel"):
    targeting_key: Any = None


class _Evaluation(msgspec.Struct):
    context: _Context | None = None


_decode = msgspec.json.Decoder(_Evaluation).decode


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, code: str, details: str) -> None:
        self.status, self.code, self.details = status, code, details


class _BoundedHttp(HttpToolsProtocol):
    """httptools halves the cost of a lookup beside h11, but would buffer a head of any size."""

    _request_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._request_bytes += len(data)
        super().data_received(data)
        if self._request_bytes > REQUEST_LIMIT_BYTES and not self.transport.is_closing():
            self.send_400_response("The request is too large.")

    def on_message_complete(self) -> None:
        self._request_bytes = 0
        super().on_message_complete()


class _ShardQueue:
    """One read of Redis at a time, for all who came during the last. A hung shard holds up no other."""

    def __init__(self, lookups: Lookups, shard: int) -> None:
        self._lookups, self._shard = lookups, shard
        self._thread = ThreadPoolExecutor(1)
        self._waiting: dict[asyncio.Future[dict[str, Arm]], list[str]] = {}
        self._reading: asyncio.Task[None] | None = None
        self._failing = False

    async def arms(self, individuals: list[str]) -> dict[str, Arm]:
        answer = asyncio.get_running_loop().create_future()
        self._waiting[answer] = individuals
        self._reading = self._reading or asyncio.create_task(self._read())
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                found: dict[str, Arm] = await answer
                return found
        except TimeoutError:
            raise Unavailable("Redis does not answer. Check redis.url, and that the server is up.") from None
        finally:
            self._waiting.pop(answer, None)

    async def _read(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            names = [name for individuals in batch.values() for name in individuals]
            read = asyncio.wrap_future(self._thread.submit(self._lookups.arms_on, self._shard, names))
            await asyncio.wait([read])
            self._log_change(error := read.exception())
            for answer in (answer for answer in batch if not answer.done()):
                answer.set_exception(error) if error else answer.set_result(read.result())
        self._reading = None

    def _log_change(self, error: BaseException | None) -> None:
        if error and not self._failing:
            logger.warning("Lookups are failing.", shard=self._shard, cause=str(error))
        elif self._failing and not error:
            logger.info("Lookups work again.", shard=self._shard)
        self._failing = error is not None


class LookupService:
    def __init__(self, config: Config) -> None:
        lookups, token = Lookups(config, REDIS_TIMEOUT_S), config.serve.token
        self._flag, self._token = config.experiment.name, token.get_secret_value().encode() if token else None
        self._queues = [_ShardQueue(lookups, shard) for shard in range(lookups.shards)]
        self.app = Starlette(
            routes=[
                Route("/ofrep/v1/evaluate/flags", self._evaluate, methods=["POST"]),
                Route("/ofrep/v1/evaluate/flags/{key:path}", self._evaluate, methods=["POST"]),
                Route("/healthz", self._health),
                Route("/readyz", self._readiness),
            ]
        )

    async def _health(self, _: Request) -> Response:
        return PlainTextResponse("OK\n")

    async def _readiness(self, _: Request) -> Response:
        answers = await asyncio.gather(*(queue.arms([]) for queue in self._queues), return_exceptions=True)
        failed = any(isinstance(answer, Exception) for answer in answers)
        status = HTTPStatus.SERVICE_UNAVAILABLE if failed else HTTPStatus.OK
        return PlainTextResponse(f"{status.phrase}\n", status)

    async def _evaluate(self, request: Request) -> Response:
        """One flag, or with no key all flags, which is the same one."""
        key = request.path_params.get("key")
        try:
            self._authorise(request)
            if key not in (None, self._flag):
                raise _Refusal(HTTPStatus.NOT_FOUND, "FLAG_NOT_FOUND", f"The only flag is {self._flag}.")
            flag = await self._flag_for(_targeting_key(await _body(request)))
        except _Refusal as refusal:
            return _refuse(refusal, key)
        if key is not None:
            return _json(flag)
        response = _json({"flags": [flag]})
        etag = response.headers["ETag"] = f'"{xxh3_64_hexdigest(response.body)}"'
        if etag in request.headers.get("If-None-Match", ""):
            return Response(status_code=HTTPStatus.NOT_MODIFIED, headers={"ETag": etag})
        return response

    def _authorise(self, request: Request) -> None:
        if self._token is not None:
            scheme, _, given = request.headers.get("Authorization", "").encode("latin-1").partition(b" ")
            if not (hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer"):
                raise _Refusal(HTTPStatus.UNAUTHORIZED, "GENERAL", "Send `Authorization: Bearer TOKEN`.")

    async def _flag_for(self, individual: str) -> dict[str, Any]:
        try:
            arm = (await self._queues[shard_of(individual, len(self._queues))].arms([individual]))[individual]
        except Unavailable as error:
            raise _Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "GENERAL", str(error)) from None
        except RitaError as error:
            raise _Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "GENERAL", str(error)) from None
        return {
            "key": self._flag,
            "value": str(arm),
            "variant": str(arm),
            "reason": _REASONS.get(arm.reason, "STATIC"),
            "metadata": {"period": arm.period, "probability": arm.probability, "reason": arm.reason},
        }


async def _body(request: Request) -> bytes:
    body = b""
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > BODY_LIMIT_BYTES:
                    details = f"The request is over {BODY_LIMIT_BYTES} bytes. Only targetingKey is needed."
                    raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "INVALID_CONTEXT", details)
    except (TimeoutError, ClientDisconnect):
        raise _Refusal(HTTPStatus.REQUEST_TIMEOUT, "GENERAL", "The request's body did not arrive.") from None
    return body


def _targeting_key(body: bytes) -> str:
    wanted = 'Send {"context": {"targetingKey": INDIVIDUAL}}.'
    try:
        context = _decode(body or b"{}").context
        if context is None or context.targeting_key in (None, ""):
            raise _Refusal(HTTPStatus.BAD_REQUEST, "TARGETING_KEY_MISSING", wanted)
        return individual_of(context.targeting_key)
    except (msgspec.ValidationError, RitaError) as error:
        raise _Refusal(
            HTTPStatus.BAD_REQUEST, "INVALID_CONTEXT", f"{str(error).rstrip('.')}. {wanted}"
        ) from None
    except (ValueError, RecursionError):
        raise _Refusal(HTTPStatus.BAD_REQUEST, "PARSE_ERROR", f"The body is not JSON. {wanted}") from None


def _json(body: dict[str, Any], status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _refuse(refusal: _Refusal, key: str | None) -> Response:
    body = {"errorCode": refusal.code, "errorDetails": refusal.details}
    response = _json(body if key is None else {"key": key, **body}, refusal.status)
    if refusal.status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif refusal.status == HTTPStatus.SERVICE_UNAVAILABLE:
        response.headers["Retry-After"] = "1"
    return response


def serve_lookups(config: Config, host: str, port: int) -> None:
    """Returns after SIGINT or SIGTERM, once the requests in hand are answered."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise RitaError(f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --port.") from None
    address, port = listener.getsockname()[:2]
    logger.info("Serving lookups.", host=host, port=port)
    if config.serve.token is None and not ip_address(address).is_loopback:
        logger.warning("Anyone who reaches this port can look up arms. Set STREAM_RITA_SERVE__TOKEN.")
    settings = uvicorn.Config(
        LookupService(config).app,
        http=_BoundedHttp,
        ws="none",
        lifespan="off",
        access_log=False,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than load balancers keep an idle connection.
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(settings).run([listener])
