"""Turns the attributes that `context` names into codes, which is how policies see them.

A code is a float. A number is its own code, and any other value's is a hash that is larger than every number.
Codes are stored, so these rules cannot change without a new format.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stream_rita.core.arrays import Floats, Mask

CODES = "codes"  # The name of the members' column that holds the codes.
MISSING = 2.0**53  # The code of an attribute that someone does not have.


def as_text(value: object) -> str:
    """An attribute's value as it is compared, so that 4, 4.0 and "4" are the same."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def hashed(text: str) -> float:
    """Only the top 52 bits are kept, so that a float holds them exactly."""
    return 2 * MISSING + 4.0 * (xxh3_64_intdigest(text.encode(errors="replace")) >> 12)


def _code_of(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        return hashed(text)
    return number + 0.0 if abs(number) < MISSING else hashed(text)  # Adding zero turns -0.0 into 0.0.


def codes_of(context: Sequence[str], people: Iterable[Mapping[str, Any]]) -> Floats:
    """A row for each individual's attributes, and a column for each name in `context`."""
    values = (attributes.get(name) for attributes in people for name in context)
    codes = np.fromiter((MISSING if value is None else _code_of(as_text(value)) for value in values), float)
    return codes.reshape(-1, len(context))


def are_numbers(codes: Floats) -> Mask:
    return codes < MISSING
