"""Maps an app's own events to outcomes. Only the fields that the mapping names are ever decoded."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

import msgspec
import numpy as np

from stream_rita.core.events.decoding import Event, decode_events
from stream_rita.core.events.fields import MILLISECONDS_FROM, Problem, bad_field
from stream_rita.core.settings import Experiment

_KEY = r'(?:[^.\\"\x00-\x1f]|\\\.)+'
_NOT_AN_OBJECT = str | int | float | bool | list[msgspec.Raw] | None
# These depend on settings, and only the worker follows the recorded ones.
_FOR_THE_WORKER = ("out_of_range", "unknown_arm")
_NOT_JSON = Problem(
    "invalid_json", "the record is not JSON in UTF-8; if it is Avro, set source.schema_registry"
)
_encode = msgspec.json.Encoder().encode

Tree = dict[str, "Tree"]


def keys_of(path: str) -> list[str]:
    r"""`result.correct` is two keys, and `user\.id` is one."""
    if not re.fullmatch(rf"{_KEY}(?:\.{_KEY})*", path):
        raise ValueError(f'{path!r} is not a path; join keys with dots, as in "result.correct"')
    return [key.replace("\\.", ".") for key in re.findall(_KEY, path)]


def tree_of(paths: Sequence[str]) -> Tree:
    tree: Tree = {}
    for path in paths:
        if inner := next((other for other in paths if other.startswith(path + ".")), None):
            raise ValueError(f"{path!r} holds {inner!r}, so it is not a single value; name a field inside it")
        node = tree
        for key in keys_of(path):
            node = node.setdefault(key, {})
    return tree


def _attribute(key: str) -> str:
    return f"key_{key.encode().hex()}"


def _type_of(tree: Tree) -> Any:
    """Takes any JSON, since events of other kinds may hold anything under the same keys."""
    if not tree:
        return Any
    fields = [(_attribute(key), _type_of(inner), None) for key, inner in tree.items()]
    names = {_attribute(key): key for key in tree}
    return msgspec.defstruct("Source", fields, rename=names, gc=False) | _NOT_AN_OBJECT


def _column(events: list[Any], path: str) -> list[Any]:
    """None where an event has nothing at this path."""
    for key in keys_of(path):
        events = list(map(getattr, events, repeat(_attribute(key)), repeat(None)))
    return events


def _strict(payload: bytes) -> bytes:
    """Rewrites what apps' libraries emit and msgspec refuses: NaN, half an emoji, a byte-order mark.

    NaN becomes null. Half an emoji stays invalid UTF-8, which is noticed only in a field that is decoded.
    """
    event = json.loads(payload, parse_constant=lambda _: None)
    return json.dumps(event, ensure_ascii=False).encode(errors="surrogatepass")


@dataclass(frozen=True)
class Mapped:
    """What a batch becomes. Records that are in neither `positions` nor `problems` are skipped."""

    positions: list[int]
    individuals: list[str]
    outcomes: list[bytes]
    problems: dict[int, Problem]  # They quote nothing from the record.


class Mapper:
    def __init__(
        self, experiment: Experiment, fields: Mapping[str, str], where: Mapping[str, Sequence[Any]]
    ) -> None:
        """`fields` gives a path for each outcome field, and `where` the values that each path may have."""
        self._experiment, self._fields, self._where = experiment, fields, where
        self._decode = msgspec.json.Decoder(_type_of(tree_of([*fields.values(), *where]))).decode

    def map(self, payloads: list[bytes], timestamps_ms: list[int], as_worker: bool = False) -> Mapped:
        """Skips empty payloads. With `as_worker`, also refuses what the worker would under these settings."""
        problems: dict[int, Problem] = {}
        events = self._parse(payloads, problems)
        positions = list(compress(range(len(payloads)), payloads))
        if problems:
            positions = [position for position in positions if position not in problems]
        for path, wanted in self._where.items():
            found = _column([events[position] for position in positions], path)
            positions = list(compress(positions, map(wanted.__contains__, found)))

        matching = [events[position] for position in positions]
        stamps_ms = [timestamps_ms[position] for position in positions]
        outcomes = self._outcomes(matching, stamps_ms)
        checked = decode_events(outcomes, np.array(stamps_ms, np.int64), self._experiment)
        good = [True] * len(outcomes)
        for index, problem in checked.problems.items():
            if as_worker or problem.reason not in _FOR_THE_WORKER:
                good[index], problems[positions[index]] = False, self._in_source_terms(problem)
        return Mapped(
            list(compress(positions, good)),
            list(compress(checked.individuals, good)),
            list(compress(outcomes, good)),
            problems,
        )

    def _parse(self, payloads: list[bytes], problems: dict[int, Problem]) -> list[Any]:
        events: list[Any] = []
        decoded = map(self._decode, payloads)
        while len(events) < len(payloads):
            try:
                events.extend(decoded)  # Keeps what came before a bad record, and resumes after it.
            except (ValueError, RecursionError):
                payload, event = payloads[len(events)], None
                try:
                    event = self._decode(_strict(payload)) if payload else None
                except (ValueError, RecursionError):
                    problems[len(events)] = _NOT_JSON
                events.append(event)
        return events

    def _outcomes(self, events: list[Any], stamps_ms: list[int]) -> list[bytes]:
        individuals, values, arms, times, ids = (
            _column(events, self._fields[name]) if name in self._fields else [None] * len(events)
            for name in ("individual", "value", "arm", "time", "id")
        )
        # A record without a timestamp has -1, and a small one would be read as seconds.
        times = [
            stamp_ms if time is None and stamp_ms >= MILLISECONDS_FROM else time
            for time, stamp_ms in zip(times, stamps_ms, strict=True)
        ]
        return list(map(_encode, map(Event, individuals, values, repeat(None), arms, times, ids)))

    def _in_source_terms(self, problem: Problem) -> Problem:
        for name, path in self._fields.items():
            if problem.detail.startswith(field := f"`{name}`"):
                rest = problem.detail.removeprefix(field)
                if name == "individual" and "got `null`" in rest:
                    return self._in_source_terms(bad_field(name, "is missing", "missing_field"))
                return Problem(problem.reason, f"{field}, from `{path}`,{rest}")
        return problem
