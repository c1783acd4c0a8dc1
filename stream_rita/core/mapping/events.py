"""Finds the events in an app's records, and reads only the paths that a mapping names.

Most records are one plain object, which msgspec decodes straight into a struct. Any other shape (a list of
events, JSON inside a string, NaN) fails that decoder, and is taken apart in Python into the same structs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter
from typing import Annotated, Any, TypeVar

import msgspec

from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.mapping.paths import Tree, index_of, keys_of, tree_of
from stream_rita.core.mapping.source import Source

MOST_EVENTS = 10_000  # In one record.
# No valid field is this long. Without a limit, a huge one would be copied for each event of a list.
_FIELD_LIMIT_BYTES = 2048
_JSON_STARTS = ("{", "[")
_NOTHING_INSIDE = Annotated[str, msgspec.Meta(pattern=r"^(?!\s*[{\[])")] | int | float | bool | None
_NOT_JSON = Problem(
    "invalid_json", "the record is not JSON in UTF-8; if it is Avro, set source.schema_registry"
)
_NOT_AN_OBJECT = Problem("invalid_json", "the event is not a JSON object; send one, or a list of them")
_TOO_MANY = Problem("too_large", f"the record holds over {MOST_EVENTS:,} events; send shorter lists")
T = TypeVar("T")


class Unreadable(msgspec.Struct, frozen=True):
    """Stands in a column where the path could not be followed, so nobody knows what the event has there."""

    why: str = ""


_IN_A_LIST = Unreadable("goes through a list; name an item by its number, as in `items.0.id`")
_IN_BROKEN_JSON = Unreadable("goes through text that is not valid JSON; mend the app's event")
_BAD_TEXT = Unreadable(f"is not UTF-8 of up to {_FIELD_LIMIT_BYTES:,} bytes; map another field")


@dataclass
class Events:
    """The events of a batch of records, numbered from 0. A record that holds none still takes one number."""

    structs: list[Any] = field(default_factory=list)  # None where there is no event to read.
    records: Sequence[int] = ()  # The record that each came from, by its place in the batch.
    problems: dict[int, Problem] = field(default_factory=dict)
    id_suffixes: dict[int, str] = field(default_factory=dict)  # For events that share their record's id.
    plain: bool = True  # Each record was one plain object, so no column holds an `Unreadable`.
    _picked: tuple[list[int] | None, list[Any]] = (None, [])  # The last events asked for, with their structs.

    def column(self, path: str, numbers: list[int]) -> list[Any]:
        """What these events have at this path, or None."""
        attributes = list(map(_attribute, keys_of(path)))
        if numbers is not self._picked[0]:
            self._picked = numbers, picked(self.structs, numbers)
        found = self._picked[1]
        try:
            return list(map(attrgetter(".".join(attributes)), found))
        except AttributeError:  # Some event has no object on the way.
            for attribute in attributes:
                found = list(map(getattr, found, repeat(attribute), repeat(None)))
            return found


def picked(column: list[T], numbers: list[int]) -> list[T]:
    """The entries of these events, whose numbers are distinct and in order."""
    return column if len(numbers) == len(column) else [column[number] for number in numbers]


def _attribute(key: str) -> str:
    return f"key_{key.encode().hex()}"


class _Node:
    """One object on the mapping's paths, with the struct that holds its mapped keys."""

    def __init__(self, tree: Tree, value_keys: list[str] | None, id_keys: list[str] | None) -> None:
        """The two lists are the rest of those fields' paths, or None if this object is not on them."""
        self.inner = {
            key: _Node(below, _after(key, value_keys), _after(key, id_keys)) if below else None
            for key, below in tree.items()
        }
        # A list on the way to the value holds one event in each item, unless the path picks an item.
        self.splits = bool(value_keys and index_of(value_keys[0]) is None)
        self.shares_id = id_keys is None
        self.indexes = {key: index_of(key) for key in tree}
        self.struct = self.struct_with({})

    def struct_with(self, types: dict[str, Any]) -> Any:
        types = {
            key: node.struct | _NOTHING_INSIDE if node else Any for key, node in self.inner.items()
        } | types
        fields = [(_attribute(key), kind, None) for key, kind in types.items()]
        return msgspec.defstruct("Mapped", fields, rename={_attribute(key): key for key in types}, gc=False)

    def read(self, value: Any) -> list[tuple[Any, str]]:
        """A struct for each event in this JSON value, with the suffix that makes its id its own."""
        value = _parsed(value)
        if isinstance(value, list) and self.splits:
            items = [item if isinstance(item, dict | list) else _IN_A_LIST for item in map(_parsed, value)]
            if not items or items.count(_IN_A_LIST) < len(items):
                return self._read_items(items)
        events: list[tuple[list[Any], str]] = [([], "")]
        for key, node in self.inner.items():
            inside = self._at(value, key)
            found = node.read(inside) if node else [(_checked(inside), "")]
            events = [([*fields, new], suffix + more) for fields, suffix in events for new, more in found]
        return [(self.struct(*fields), suffix) for fields, suffix in events]

    def _read_items(self, items: list[Any]) -> list[tuple[Any, str]]:
        events = []
        for number, item in enumerate(items):
            place = f"#{number}" if self.shares_id else ""
            events += [(struct, place + suffix) for struct, suffix in self.read(item)]
            _limit(events)
        return events

    def _at(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return value.get(key)
        if isinstance(value, list) and value:
            if (index := self.indexes[key]) is None:
                return _IN_A_LIST
            return value[index] if -len(value) <= index < len(value) else None
        return value if isinstance(value, Unreadable) else None


def _after(key: str, keys: list[str] | None) -> list[str] | None:
    return keys[1:] if keys and keys[0] == key else None


def _limit(events: list[Any]) -> None:
    if len(events) > MOST_EVENTS:
        raise Refused(_TOO_MANY)


def _loads(text: str) -> Any:
    """Python's own parser takes what apps' libraries emit and msgspec refuses. NaN becomes null."""
    return json.loads(text, parse_constant=lambda _: None)


def _parsed(value: Any) -> Any:
    """Opens JSON that was sent inside a string."""
    if isinstance(value, str) and value.lstrip().startswith(_JSON_STARTS):
        try:
            return _loads(value)
        except ValueError:
            return _IN_BROKEN_JSON
    return value


def _checked(leaf: Any) -> Any:
    try:
        return leaf if len(msgspec.json.encode(leaf)) <= _FIELD_LIMIT_BYTES else _BAD_TEXT
    except UnicodeEncodeError:
        return _BAD_TEXT


class EventReader:
    """Turns records into `Events`, for one mapping."""

    def __init__(self, source: Source) -> None:
        paths = source.fields.paths
        id_keys = keys_of(paths["id"][0]) if "id" in paths else None
        self._root = _Node(tree_of(source.paths), keys_of(paths["value"][0]), id_keys)
        self._each = keys_of(source.each) if source.each else []
        # A record that has anything where `each` begins must fail the fast decoder.
        fast = self._root.struct_with(dict.fromkeys(self._each[:1], None))
        self._decode = msgspec.json.Decoder(fast).decode

    def read(self, payloads: list[bytes]) -> Events:
        events, records = Events(), list[int]()
        structs, decoded, done = events.structs, map(self._decode, payloads), 0
        while True:
            try:
                structs.extend(decoded)  # Keeps what came before a failure, and resumes after it.
                break
            except (ValueError, RecursionError):
                failed = done + len(structs) - len(records)
            records += range(done, failed)
            self._take_apart(payloads[failed], events)
            records += [failed] * (len(structs) - len(records))
            done = failed + 1
        rest = range(done, len(payloads))
        events.records = [*records, *rest] if records else rest
        return events

    def _take_apart(self, payload: bytes, events: Events) -> None:
        found: list[tuple[Any, str]] = []
        try:
            # Bytes that are not UTF-8 become surrogates, which matter only in a field that is mapped.
            text = payload.decode(json.detect_encoding(payload), "surrogateescape") or "[]"
            for event in self._whole_events(_loads(text)):
                found += self._root.read(event) if isinstance(event, dict) else [(_NOT_AN_OBJECT, "")]
                _limit(found)
        except Refused as refused:
            found = [(refused.problem, "")]
        except (ValueError, RecursionError):
            found = [(_NOT_JSON, "")]
        events.plain = False
        for event, suffix in found or [(None, "")]:
            if isinstance(event, Problem):
                events.problems[len(events.structs)], event = event, None
            elif suffix:
                events.id_suffixes[len(events.structs)] = suffix
            events.structs.append(event)

    def _whole_events(self, value: Any) -> list[Any]:
        """A record is one event, a list of them, or an object with such a list at `each`."""
        value = inside = _parsed(value)
        if isinstance(value, list):
            return [event for item in value for event in self._whole_events(item)]
        for key in self._each:
            inside = _parsed(inside.get(key)) if isinstance(inside, dict) else None
        return self._whole_events(inside) if self._each and inside is not None else [value]
