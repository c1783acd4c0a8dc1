"""Compares `.history` with the decisions that were published."""

from collections import defaultdict

import numpy as np

from stream_rita.core.draws import CERTAIN
from stream_rita.core.formats.checkpoint import restore
from stream_rita.core.formats.history import DecisionBlock
from stream_rita.core.shard import Shard
from stream_rita.core.state.members import Reason


def lives_in(blocks, lifecycle):
    """By serial number: the decisions in order, and each period's count of outcomes and rank."""
    decisions, totals = defaultdict(list), defaultdict(dict)
    arms, metric = lifecycle.arm_names, lifecycle.experiment.metric
    for block in blocks:
        columns = {name: column.tolist() for name, column in block.columns.items()}
        for at, serial in enumerate(columns["serial"]):
            row = {name: column[at] for name, column in columns.items()}
            if isinstance(block, DecisionBlock):
                probabilities = {
                    arm: ppm / CERTAIN for arm, ppm in zip(arms, row["ppm"], strict=False) if ppm
                }
                reason = Reason(row["reason"]).name
                decisions[serial].append((block.period, arms[row["arm"]], reason, probabilities))
            elif block.status != "ending" and block.metric == metric:
                assert block.period not in totals[serial], "The history has a period's totals twice."
                totals[serial][block.period] = row["count"], None if np.isnan(row["rank"]) else row["rank"]
    return decisions, totals


def _possible(probabilities):
    return {arm: probability for arm, probability in probabilities.items() if probability}


def check_history(blocks, published, records, state):
    """Everyone in Redis's `records` must have their published decisions in the history, once and in order.

    `published` holds each individual's. Those of a life that was forgotten come first, and are left out.
    """
    shard, blocks = Shard(0, state, lambda _: True), list(blocks)
    restore(shard, dict(records))
    for name, part in shard.experiments.items():
        own = {
            key: [each for each in theirs if each.get("experiment", name) == name]
            for key, theirs in published.items()
        }
        _check_experiment([block for block in blocks if block.experiment == name], own, part)


def _check_experiment(blocks, published, part):
    members, slots = part.members, part.entered
    decisions, totals = lives_in(blocks, part.lifecycle)
    names, serials = members.individuals(slots), members.serials(slots)
    assert len(set(serials.tolist())) == len(names), "Two individuals share a serial number."
    for name, serial, first in zip(names, serials, members["first_period"][slots], strict=True):
        theirs = published[name]
        life = theirs[len(theirs) - len(decisions[serial]) :]
        fields = [
            (each["period"], each["arm"], each["reason"], _possible(each["probabilities"])) for each in life
        ]
        assert decisions[serial] == fields, f"The history of {name} is not what was published."
        assert life and life[0]["period"] == first, f"The history of {name} lacks its start."
        assert all(each["period"] <= first for each in theirs[: -len(life)])
        for past in (each["previous"] for each in life[1:] if each["previous"]):
            count, rank = totals[serial][past["period"]]
            assert count == past["outcomes"] and (rank is None) == (past["rank"] is None)
            assert rank is None or abs(rank - past["rank"]) < 1e-6, f"The history of {name} has another rank."
