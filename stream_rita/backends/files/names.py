"""Finds the columns that the user asked for among the names in a file."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress

from stream_rita.core.errors import RitaError
from stream_rita.core.mapping.paths import keys_of


def fold(name: str) -> str:
    """The name without regard to case, padding and word separators."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def position(name: str, header: Sequence[str]) -> int:
    """Finds a column by its exact name, or else by its folded name."""
    folded = [fold(title) for title in header]
    matches = [i for i, title in enumerate(header) if title == name]
    matches = matches or [i for i, title in enumerate(folded) if title == fold(name)]
    if len(matches) > 1:
        raise RitaError(f"{len(matches)} columns are named {name!r}. Rename all but one.")
    if not matches:
        nearest = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0)
        hint = f" The nearest is {header[folded.index(nearest[0])][:60]!r}." if nearest else ""
        found = ", ".join(repr(title[:60]) for title in header[:100]) or "none"
        raise RitaError(f"it has no column {name!r}.{hint} Columns found: {found}.")
    return matches[0]


def locate(name: str, header: Sequence[str]) -> tuple[int, list[str]]:
    """Finds a column, or else the column in which a path begins, with the path's further keys."""
    if fold(name) not in map(fold, header):
        with suppress(ValueError):
            first, *rest = keys_of(name)
            if fold(first) in map(fold, header):
                return position(first, header), rest
    return position(name, header), []
