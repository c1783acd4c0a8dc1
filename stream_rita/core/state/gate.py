"""Decides who may enter an experiment, and on which arm. Lookups and workers both ask it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_128_intdigest

from stream_rita.core import draws
from stream_rita.core.arrays import Array, Ints, Mask
from stream_rita.core.events.layers import open_buckets
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.policies import load_policy
from stream_rita.core.policies.base import Common, FirstProbabilities
from stream_rita.core.policies.context import as_text, codes_of
from stream_rita.core.settings import BEST, BUCKETS, Experiment
from stream_rita.core.state.members import Reason

# Why someone is outside an experiment. The gate gives the second and third, and a shard the others.
INSIDE, INELIGIBLE, TRAFFIC, UNEXPOSED, OVERRIDDEN = range(5)
CAUSES = ("inside", "ineligible", "traffic", "unexposed", "overridden")
_REMEMBERED_EACH = 256  # Sets of attribute values for each experiment, on average.

Attributes = Mapping[str, Any]
AttributesOf = Callable[[Ints], Sequence[Attributes]]  # Asked only for the pairs that need them, by position.


class Learned(msgspec.Struct, array_like=True):
    """What a policy has learned that bears on first arms, and the arms that it had then."""

    arms: tuple[str, ...]
    common: Common


class Firsts(NamedTuple):
    """The first decisions of some newcomers."""

    seeds: Array
    held_out: Mask
    arms: Ints
    ppm: Ints  # A column for each arm id, as far as any of the experiments has them.
    reasons: Ints


@lru_cache(maxsize=4096)
def decoded_attributes(packed: bytes) -> Attributes:
    attributes: Attributes = msgspec.json.decode(packed or b"{}")
    return attributes


def is_eligible(experiment: Experiment, attributes: Attributes) -> bool:
    """A missing attribute is not eligible."""
    found = ((attributes.get(key), allowed) for key, allowed in experiment.eligible.items())
    return all(value is not None and as_text(value) in allowed for value, allowed in found)


def final_arm(lifecycle: Lifecycle, favourite: int) -> int | None:
    """Once an experiment has ended, the arm for anyone of whom nothing is known."""
    if lifecycle.ended is None:
        return None
    if lifecycle.ended == BEST:
        return favourite if favourite in lifecycle.offered else lifecycle.default_arm
    return lifecycle.arm_names.index(lifecycle.ended)


class Gate:
    """Holds the rules of some experiments as tables, with a row for each.

    Its methods take pairs: `which` gives a row for each individual. So one call serves many individuals in
    one experiment, as for a worker, or one individual in many, as for a lookup.
    """

    def __init__(
        self,
        project_salt: str,
        lifecycles: Sequence[Lifecycle],
        favourites: Sequence[int],
        learned: Mapping[int, Learned],
    ) -> None:
        """`learned` is by the experiment's number."""
        self._experiments = experiments = [lifecycle.experiment for lifecycle in lifecycles]
        self._keys = np.array([draws.key_of(each.salt) for each in experiments], np.uint64)
        # Buckets come from a hash of their own, so they are independent of the arm and the holdout.
        salts = (
            ["layer", project_salt, each.layer] if each.layer else ["traffic", each.salt]
            for each in experiments
        )
        self._bucket_keys = np.array(
            [draws.key_of(msgspec.json.encode(salt).decode()) for salt in salts], np.uint64
        )
        is_open = np.array(list(map(open_buckets, lifecycles)), bool).reshape(-1, BUCKETS)
        self._limited = np.count_nonzero(is_open, axis=1) < BUCKETS
        self._open = np.packbits(is_open, axis=1, bitorder="little")
        self._selective = np.array([bool(each.eligible) for each in experiments], bool)
        self._holdouts = np.array([each.holdout for each in experiments])
        self._ended = np.array([lifecycle.ended is not None for lifecycle in lifecycles], bool)

        width = max((len(lifecycle.offers) for lifecycle in lifecycles), default=0)
        # The ids and the probabilities in the order in which they are drawn, and the probabilities by id.
        self._ids, self._in_order, self._by_id = np.zeros((3, len(lifecycles), width), np.uint32)
        for row, (lifecycle, favourite) in enumerate(zip(lifecycles, favourites, strict=True)):
            final = final_arm(lifecycle, favourite)
            ids = lifecycle.offered if final is None else [final]
            self._ids[row, : len(ids)] = ids
            self._in_order[row, : len(ids)] = self._by_id[row, ids] = draws.even_ppm(1, len(ids))[0]

        # The same for those outside the holdout. Where they depend on attributes, a function gives them.
        self._informed_in_order, self._informed_by_id = self._in_order.copy(), self._by_id.copy()
        self._personal: dict[int, FirstProbabilities] = {}
        self._informed = False
        for row, lifecycle in enumerate(lifecycles):
            experiment, known = lifecycle.experiment, learned.get(lifecycle.number)
            if known is None or lifecycle.ended is not None:
                continue
            if probabilities := load_policy(experiment).first_probabilities(known.common, known.arms):
                self._informed, ids = True, lifecycle.offered
                if experiment.context:
                    self._personal[row] = probabilities
                else:
                    (ppm,) = draws.to_ppm(probabilities(np.zeros((1, 0))))
                    self._informed_in_order[row, : len(ids)] = self._informed_by_id[row, ids] = ppm
        self._is_personal = np.isin(np.arange(len(lifecycles)), list(self._personal))
        self._remembered: dict[tuple[int, int], Ints] = {}  # By row, and a hash of the attributes' values.

    def causes(self, which: Ints, individuals: Array, attributes_of: AttributesOf) -> Ints:
        """For each pair, INSIDE if the individual may enter the experiment, or else why they may not."""
        causes = np.full(len(which), INSIDE, np.uint8)
        if len(limited := np.flatnonzero(self._limited[which])):
            rows = which[limited]
            seeds = draws.keyed_seeds(self._bucket_keys[rows].tolist(), individuals[limited].tolist())
            buckets = draws.tickets(seeds, draws.BUCKET_DRAW, BUCKETS)
            is_open = (self._open[rows, buckets >> 3] >> (buckets & 7)) & 1  # Eight buckets to a byte.
            causes[limited[is_open == 0]] = TRAFFIC
        if len(selective := np.flatnonzero(self._selective[which])):
            experiments = (self._experiments[row] for row in which[selective].tolist())
            eligible = np.fromiter(
                map(is_eligible, experiments, attributes_of(selective)), bool, len(selective)
            )
            causes[selective[~eligible]] = INELIGIBLE
        return causes

    def firsts(self, which: Ints, individuals: Array, attributes_of: AttributesOf) -> Firsts:
        """Draws each pair's first arm.

        The random number does not depend on the probabilities, so a small change in those moves few people.
        """
        seeds = draws.keyed_seeds(self._keys[which].tolist(), individuals.tolist())
        held_out = draws.held_out(seeds, self._holdouts[which])
        in_order, by_id = self._in_order[which], self._by_id[which]
        if self._informed:
            served = np.flatnonzero(~held_out)
            rows = which[served]
            in_order[served], by_id[served] = self._informed_in_order[rows], self._informed_by_id[rows]
            if len(pairs := served[self._is_personal[rows]]):
                in_order[pairs], by_id[pairs] = self._personal_ppm(
                    which[pairs].tolist(), attributes_of(pairs)
                )
        arms = self._ids[which, draws.draw_arms(seeds, draws.FIRST_DRAW, in_order)]
        reasons = np.where(
            self._ended[which], Reason.ended, np.where(held_out, Reason.holdout, Reason.enrolled)
        )
        return Firsts(seeds, held_out, arms.astype(np.uint8), by_id, reasons.astype(np.uint8))

    def _personal_ppm(self, rows: list[int], people: Sequence[Attributes]) -> Ints:
        """The probabilities that attributes give each pair, as two tables: in order, and by id.

        Results are cached, because many individuals share attributes and one lookup may ask 100 policies.
        """
        known, keys, missing = self._remembered, [], defaultdict[int, dict[int, Attributes]](dict)
        for row, attributes in zip(rows, people, strict=True):
            values = list(map(attributes.get, self._experiments[row].context or ()))
            keys.append(key := (row, xxh3_128_intdigest(repr(values).encode())))
            if key not in known:
                missing[row][key[1]] = attributes
        for row, new in missing.items():
            codes = codes_of(self._experiments[row].context or (), new.values())
            ppm = draws.to_ppm(self._personal[row](codes))
            ids = self._ids[row, : ppm.shape[1]]
            tables = np.zeros((len(new), 2, self._ids.shape[1]), np.uint32)
            tables[:, 0, : len(ids)] = tables[:, 1, ids] = ppm
            known.update(zip(zip(repeat(row), new), tables, strict=True))
        if len(known) > _REMEMBERED_EACH * len(self._personal):
            self._remembered = {}  # It is not cleared, because another thread may be reading it.
        return np.array([known[key] for key in keys]).swapaxes(0, 1)
