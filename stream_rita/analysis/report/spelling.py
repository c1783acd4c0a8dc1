"""Notices when a file spells one arm in two ways."""

import difflib
from collections.abc import Mapping

from stream_rita.core.estimates.intervals import FEWEST


def likely_typos(individuals: Mapping[str, int]) -> dict[str, str]:
    """Maps each suspect arm to the one that was probably meant, given how many individuals had each.

    An arm is suspect if it differs from a commoner one only in case, spaces or separators, or if it is too
    rare for an estimate and resembles an arm that is not.
    """
    by_size = sorted(individuals, key=lambda arm: -individuals[arm])
    meant: dict[str, str] = {}  # By plain spelling.
    typos = {}
    for arm in by_size:
        plain, rare = _plain(arm), individuals[arm] < FEWEST
        if plain in meant:
            typos[arm] = meant[plain]
        elif not rare:
            meant[plain] = arm
        elif close := difflib.get_close_matches(plain, meant, 1):
            typos[arm] = meant[close[0]]
    return typos


def _plain(arm: str) -> str:
    return "".join(arm.casefold().replace("_", " ").replace("-", " ").split())
