"""Reads and checks a trial's own file, which has a row for each individual and period."""

from pathlib import Path

import numpy as np

from stream_rita.analysis.report.evidence import Evidence
from stream_rita.analysis.report.spelling import likely_typos
from stream_rita.backends.files.tables import open_columns
from stream_rita.core.arrays import Array, Ints, Mask, grouped
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.intervals import FEWEST
from stream_rita.core.policies.pooled import MOST_ARMS
from stream_rita.core.settings import VALUE_LIMIT
from stream_rita.core.words import counted_noun

_LEAST_PROBABILITY = 1e-9
_LAST_PERIOD = 10**9
_MOST_SPELLINGS = 100  # With more, the column does not hold arms, and the file is refused.


def trial_evidence(path: Path, own: dict[str, str], where: dict[str, list[str]] | None) -> Evidence:
    """`own` has the file's own names for any of its columns."""
    names = {role: own.get(role, role) for role in ("individual", "period", "arm", "probability", "response")}
    with open_columns(path, list(names.values()), where) as found:
        columns = {role: found[name] for role, name in names.items()}
        (individuals, who), (arm_names, arms) = columns["individual"].ids(), columns["arm"].labels()
        periods, probabilities = columns["period"].numbers(), columns["probability"].numbers()
        responses = columns["response"].numbers(may_be_blank=True)
        columns["period"].refuse(
            (periods != np.floor(periods)) | (periods < 0) | (periods > _LAST_PERIOD),
            f"is not a period. Number the periods with whole numbers from 0 to {_LAST_PERIOD:,}.",
        )
        columns["probability"].refuse(
            (probabilities < _LEAST_PROBABILITY) | (probabilities > 1),
            "is not usable. Give the probability of the arm received, above 0 and up to 1, such as 0.6.",
        )
        columns["response"].refuse(
            np.abs(responses) > VALUE_LIMIT, f"is beyond {VALUE_LIMIT:g}. Use a larger unit."
        )
        repeated = np.ones(len(who), bool)
        repeated[np.unique(who * (_LAST_PERIOD + 1) + periods.astype(np.int64), return_index=True)[1]] = False
        columns["individual"].refuse(
            repeated, "has an earlier row for the same period. Keep one row for each period."
        )
    kept, notes = _check_spelling(arm_names, arms, who)
    arm_names, usable, arms = arm_names[kept], kept[arms], (kept.cumsum() - 1)[arms]
    if len(arm_names) > MOST_ARMS:
        first = ", ".join(repr(arm[:30]) for arm in arm_names[:12])
        raise RitaError(
            f"{path} has {len(arm_names):,} different arms, and a report takes up to {MOST_ARMS}. Check the "
            f"spelling in the column {names['arm']!r}, which begins {first}."
        )
    given = {"who": who, "period": periods.astype(np.int64), "arm": arms, "probability": probabilities}
    answered = ~np.isnan(responses)
    given |= {"response": responses, "comparable": np.ones(len(who), bool)}
    order = grouped(given["period"])
    order = order[(answered & usable)[order]]
    rows = {name: column[order] for name, column in given.items()}
    if left_out := columns["arm"].left_out:
        notes.append(f"Rows left out by --where: {left_out:,}.")
    if blank := len(answered) - int(answered.sum()):
        notes.append(f"Rows left out because their response is blank: {blank:,}.")
    return Evidence(path.name, tuple(arm_names), len(individuals), notes, lambda: iter([rows]))


def _check_spelling(names: Array, arms: Ints, who: Ints) -> tuple[Mask, list[str]]:
    """Which arms to keep, and a note on each likely typo. One that is too rare for an estimate goes."""
    kept, notes = np.ones(len(names), bool), list[str]()
    if len(names) > _MOST_SPELLINGS:
        return kept, notes
    individuals = np.bincount(np.unique(who * len(names) + arms) % len(names))
    for typo, meant in likely_typos(dict(zip(names, individuals.tolist(), strict=True))).items():
        at = names.tolist().index(typo)
        kept[at] = individuals[at] >= FEWEST
        rows = counted_noun(int(np.count_nonzero(arms == at)), "row")
        fate = "counted as an arm of its own" if kept[at] else "left out"
        notes.append(
            f"The arm {typo!r}, in {rows}, may be a typo for {meant!r}. It is {fate}. If it is a typo, "
            "correct the file."
        )
    return kept, notes
