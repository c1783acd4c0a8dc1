"""Paths into an app's events, such as `result.correct`, and the values that stand for nothing."""

import re
from collections.abc import Sequence
from functools import reduce

_KEY = r'(?:[^.\\"\x00-\x1f]|\\\.)+'

# What programs write where they have no id. Taken as ids, they would merge many people into one.
PLACEHOLDERS = frozenset(
    {"undefined", "[object Object]", "null", "NULL", "(null)", "None", "NaN", "nan"}
    | {"\\N", "NA", "<NA>", "N/A", "#N/A", "n/a"}
)

KEY, HEADERS = "$key", "$headers"  # A path that starts with one of these is outside the record's value.

Tree = dict[str, "Tree"]


def keys_of(path: str) -> list[str]:
    r"""`result.correct` is two keys, and `user\.id` is one.

    A URL, which xAPI uses as a key, takes the rest of the path, unless the path escapes its own dots.
    """
    if not re.fullmatch(rf"{_KEY}(?:\.{_KEY})*", path):
        raise ValueError(f'{path!r} is not a path; join keys with dots, as in "result.correct"')
    keys = [key.replace("\\.", ".") for key in re.findall(_KEY, path)]
    url = next((at for at, key in enumerate(keys) if "://" in key), None)
    return keys if url is None or "\\." in path else [*keys[:url], ".".join(keys[url:])]


def starts_with(path: str, start: str) -> bool:
    return keys_of(path)[: len(keys_of(start))] == keys_of(start)


def index_of(key: str) -> int | None:
    """The item that this key names in a list: `0` is the first and `-1` the last."""
    return int(key) if re.fullmatch(r"-?[0-9]{1,9}", key) else None


def tree_of(paths: Sequence[str]) -> Tree:
    """Merges paths by their common keys. Raises ValueError if one path ends where another goes on."""
    tree: Tree = {}
    ends = {path: reduce(lambda node, key: node.setdefault(key, {}), keys_of(path), tree) for path in paths}
    for path in filter(ends.get, paths):
        inner = next(other for other in paths if starts_with(other, path) and not starts_with(path, other))
        raise ValueError(f"{path!r} holds {inner!r}, so it is not a single value; name a field inside it")
    return tree
