"""Finds the events in an app's records, and reads only the paths that a mapping names.

Most records are one plain object, which msgspec decodes straight into a struct. Any other shape (a list of
events, JSON inside a string, NaN) fails that decoder, and is taken apart in Python into the same structs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate, repeat
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from stream_rita.core.arrays import Ints
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.mapping.paths import HEADERS, KEY, Tree, index_of, keys_of, tree_of
from stream_rita.core.mapping.source import Source, listed

MOST_EVENTS = 10_000  # In one record.
# Fields outside a list are copied for each of its items, so a small record can become a huge output.
_MOST_MAPPED_BYTES = 16 * 1024 * 1024
_JSON_STARTS = ("{", "[")
_NOTHING_INSIDE = Annotated[str, msgspec.Meta(pattern=r"^(?!\s*[{\[])")] | int | float | bool | None
NOT_JSON = Problem(
    "invalid_json", "the record is not JSON in UTF-8; if it is Avro or Protobuf, set source.schema_registry"
)
_NOT_AN_OBJECT = Problem("invalid_json", "the event is not a JSON object; send one, or a list of them")
_TOO_MANY = Problem("too_large", f"the record holds over {MOST_EVENTS:,} events; send shorter lists")
_TOO_LARGE = Problem("too_large", "the mapped fields of the record's events pass 16 MiB; send shorter lists")
T = TypeVar("T")


class Unreadable(msgspec.Struct, frozen=True):
    """Stands in a column where the path could not be followed, so nobody knows what the event has there."""

    why: str = ""


_IN_A_LIST = Unreadable("goes through a list; name an item by its number, as in `items.0.id`")
_IN_BROKEN_JSON = Unreadable("goes through text that is not valid JSON; mend the app's event")
_BAD_TEXT = Unreadable("is not UTF-8 text; map another field")


@dataclass
class AppEvents:
    """The events of some records, numbered from 0. A record that holds none still takes one number."""

    structs: list[Any] = field(default_factory=list)  # None where there is no event to read.
    records: Sequence[int] = ()  # The record that each came from, by its place among them.
    problems: dict[int, Problem] = field(default_factory=dict)
    id_suffixes: dict[int, str] = field(default_factory=dict)  # For events that share their record's id.
    metrics: dict[int, set[str]] = field(default_factory=dict)  # For events that count for only some.
    plain: bool = True  # Each record was one plain object, so no column holds an `Unreadable`.
    _picked: tuple[Ints | None, list[Any]] = (None, [])  # The last events asked for, with their structs.

    def column(self, path: str, numbers: Ints) -> list[Any]:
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


def picked(column: list[T], numbers: Ints) -> list[T]:
    """The entries of these events, whose numbers are distinct and in order."""
    return column if len(numbers) == len(column) else [column[number] for number in numbers.tolist()]


def _attribute(key: str) -> str:
    return f"key_{key.encode().hex()}"


class _Found(NamedTuple):
    """One event of a record."""

    struct: Any
    place: str = ""  # The lists and items that it is in, if its record was split.
    id_suffix: str = ""
    metrics: set[str] | None = None  # None stands for all.


class _Node:
    """One object on the mapping's paths, with the struct that holds its mapped keys."""

    def __init__(self, tree: Tree, id_keys: Sequence[str]) -> None:
        """`id_keys` is the rest of the id's path, or empty if this object is not on it."""
        self.inner = {
            key: _Node(below, _after(key, id_keys)) if below else None for key, below in tree.items()
        }
        self.shares_id = not id_keys
        self.indexes = {key: index_of(key) for key in tree}
        self.struct = self.struct_with({})

    def struct_with(self, types: dict[str, Any]) -> Any:
        types = {
            key: node.struct | _NOTHING_INSIDE if node else Any for key, node in self.inner.items()
        } | types
        fields = [(_attribute(key), kind, None) for key, kind in types.items()]
        return msgspec.defstruct("Mapped", fields, rename={_attribute(key): key for key in types}, gc=False)

    def read(self, value: Any, value_keys: Sequence[str] = ()) -> list[_Found]:
        """The events in this JSON value. A list on the way along `value_keys` holds one in each item."""
        if isinstance(value := parsed(value), str | int | float):
            return [_Found(value)]  # As the fast decoder has it, for a fallback path that ends here.
        if self._splits(value, value_keys):
            items = [item if isinstance(item, dict | list) else _IN_A_LIST for item in map(parsed, value)]
            if not items or items.count(_IN_A_LIST) < len(items):
                return self._read_items(items, value_keys)
        fields, many, split = list[Any](), [_Found(None)], None
        for key, node in self.inner.items():
            inside = self._at(value, key)
            if node and (rest := _after(key, value_keys)):
                many, split = node.read(inside, rest), len(fields)
                fields.append(None)
            else:
                fields.append(node.read(inside)[0].struct if node else checked_text(inside))
        if split is None:
            return [_Found(self.struct(*fields))]
        before, after = fields[:split], fields[split + 1 :]
        return [_Found(self.struct(*before, each.struct, *after), *each[1:]) for each in many]

    def meets_a_list(self, value: Any, value_keys: Sequence[str]) -> bool:
        if self._splits(value := parsed(value), value_keys):
            return True
        node = self.inner[value_keys[0]]
        return node is not None and node.meets_a_list(self._at(value, value_keys[0]), value_keys[1:])

    def _splits(self, value: Any, value_keys: Sequence[str]) -> bool:
        """A path that picks an item by its number does not split the list."""
        return isinstance(value, list) and bool(value_keys) and self.indexes[value_keys[0]] is None

    def _read_items(self, items: list[Any], value_keys: Sequence[str]) -> list[_Found]:
        events = []
        for number, item in enumerate(items):
            place, suffix = f"{id(self)}#{number} ", f"#{number}" * self.shares_id
            found = self.read(item, value_keys)
            events += [_Found(each.struct, place + each.place, suffix + each.id_suffix) for each in found]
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


def _after(key: str, keys: Sequence[str]) -> Sequence[str]:
    return keys[1:] if keys and keys[0] == key else ()


def _limit(events: list[Any]) -> None:
    if len(events) > MOST_EVENTS:
        raise Refused(_TOO_MANY)


def _loads(text: str) -> Any:
    """Python's own parser takes what apps' libraries emit and msgspec refuses. NaN becomes null.

    msgspec reads the integers, because one that is too long for the worker would cost its whole batch.
    """
    return json.loads(text, parse_constant=lambda _: None, parse_int=msgspec.json.decode)


def parsed(value: Any) -> Any:
    """Opens JSON that was sent inside a string."""
    if isinstance(value, str) and value.lstrip().startswith(_JSON_STARTS):
        try:
            return _loads(value)
        except ValueError:
            return _IN_BROKEN_JSON
    return value


def checked_text(leaf: Any) -> Any:
    try:
        msgspec.json.encode(leaf)
    except UnicodeEncodeError:
        return _BAD_TEXT
    return leaf


def _first_keys(paths: tuple[str, ...]) -> Sequence[str]:
    return keys_of(paths[0]) if paths else ()


class EventReader:
    """Turns records into `AppEvents`, for one mapping."""

    def __init__(self, source: Source) -> None:
        self._root = _Node(tree_of(source.paths), _first_keys(listed(source.fields.id)))
        self._outside = _Node(
            {key: below for key, below in tree_of(source.paths).items() if key in (KEY, HEADERS)}, ()
        )
        self._id_is_outside = any(keys_of(path)[0] in (KEY, HEADERS) for path in listed(source.fields.id))
        self._value_keys = {name: _first_keys(listed(each.value)) for name, each in source.metrics.items()}
        self._has_arms = source.fields.arms is not None
        self._each = keys_of(source.each) if source.each else []
        self.tree = tree_of(source.paths)  # Every path of a record that may be read.
        if self._each:
            *way, last = self._each
            reduce(lambda node, key: node.setdefault(key, {}), way, self.tree)[last] = tree_of(source.paths)
        # A record that has anything where `each` begins must fail the fast decoder.
        fast = self._root.struct_with(dict.fromkeys(self._each[:1], None))
        self._decode = msgspec.json.Decoder(fast).decode

    def read(self, payloads: list[bytes], envelopes: list[dict[str, Any]] | None = None) -> AppEvents:
        events, records = AppEvents(), list[int]()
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
        if envelopes is not None:
            self._add_envelopes(envelopes, events)
        return events

    def _add_envelopes(self, envelopes: list[dict[str, Any]], events: AppEvents) -> None:
        events.plain, attributes, first = False, self._outside.struct.__struct_fields__, 0
        outside = [self._outside.read(envelope)[0].struct for envelope in envelopes]
        for number, (struct, record) in enumerate(zip(events.structs, events.records, strict=True)):
            for attribute in attributes if struct is not None else ():
                setattr(struct, attribute, getattr(outside[record], attribute))
            if record != events.records[first]:
                first = number
            elif self._id_is_outside and number > first:  # The events of one record are not repeats.
                events.id_suffixes[number] = f"#{number - first}"

    def _take_apart(self, payload: bytes, events: AppEvents) -> None:
        found: list[_Found] = []
        try:
            # Bytes that are not UTF-8 become surrogates, which matter only in a field that is mapped.
            text = payload.decode(json.detect_encoding(payload), "surrogateescape") or "[]"
            for event in self._whole_events(_loads(text)):
                found += self._split(event) if isinstance(event, dict) else [_Found(_NOT_AN_OBJECT)]
                _limit(found)
            if len(found) * len(payload) > _MOST_MAPPED_BYTES:
                sizes = accumulate(len(msgspec.json.encode(each.struct)) for each in found)
                if any(size > _MOST_MAPPED_BYTES for size in sizes):
                    raise Refused(_TOO_LARGE)
        except Refused as refused:
            found = [_Found(refused.problem)]
        except (ValueError, RecursionError):
            found = [_Found(NOT_JSON)]
        events.plain = False
        for number, (struct, _, id_suffix, metrics) in enumerate(
            found or [_Found(None)], len(events.structs)
        ):
            if isinstance(struct, Problem):
                events.problems[number], struct = struct, None
            if id_suffix:
                events.id_suffixes[number] = id_suffix
            if metrics is not None:
                events.metrics[number] = metrics
            events.structs.append(struct)

    def _split(self, event: dict[str, Any]) -> list[_Found]:
        """Each metric is split by its own lists alone, so a lesson with ten answers is still one lesson."""
        root, value_keys = self._root, self._value_keys
        in_lists = [name for name, keys in value_keys.items() if keys and root.meets_a_list(event, keys)]
        if not in_lists:
            return root.read(event)
        by_place: dict[str, _Found] = {}
        if others := value_keys.keys() - in_lists:
            by_place[""] = root.read(event)[0]._replace(metrics=others)
        for name in in_lists:
            for each in root.read(event, value_keys[name]):
                metrics = by_place.get(each.place, each).metrics or set()
                by_place[each.place] = each._replace(metrics=metrics | {name})
        if not by_place and self._has_arms:  # With only empty lists, it may still be an exposure.
            return [root.read(event)[0]._replace(metrics=set())]
        return list(by_place.values())

    def _whole_events(self, value: Any) -> list[Any]:
        """A record is one event, a list of them, or an object with such a list at `each`."""
        value = inside = parsed(value)
        if isinstance(value, list):
            return [event for item in value for event in self._whole_events(item)]
        for key in self._each:
            inside = parsed(inside.get(key)) if isinstance(inside, dict) else None
        return self._whole_events(inside) if self._each and inside is not None else [value]
