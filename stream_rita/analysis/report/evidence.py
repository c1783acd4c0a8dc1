"""What a report is made from: an export, or a trial's own file. DuckDB sums the rows, which may be many."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

from stream_rita.analysis.export_files import (
    Files,
    Manifest,
    guardrail_columns,
    individual_columns,
    open_export,
)
from stream_rita.analysis.report.spelling import likely_typos
from stream_rita.backends.files.database import database
from stream_rita.backends.files.tables import open_columns
from stream_rita.core.arrays import Array, Columns, Floats, Ints, Mask, starts_of
from stream_rita.core.closing.summary import PROBABILITY_BINS
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.activity import POLICY
from stream_rita.core.estimates.intervals import FEWEST
from stream_rita.core.policies.pooled import MOST_ARMS
from stream_rita.core.settings import VALUE_LIMIT
from stream_rita.core.words import counted_noun

_LEAST_PROBABILITY = 1e-9
_LAST_PERIOD = 10**9
_BATCH_ROWS = 1_000_000
_MOST_SPELLINGS = 100  # With more, the column does not hold arms, and the file is refused.


@dataclass(frozen=True)
class Evidence:
    """The data behind a report, as tables in which individuals and arms are numbers from 0.

    `responses` has the responses outside the holdout. An export also has `all_responses` and `people`.
    Overridden individuals are in none of them. A response is `comparable` if its arm was drawn from among
    today's arms.
    """

    db: duckdb.DuckDBPyConnection
    title: str
    arms: tuple[str, ...]
    individuals: int
    manifest: Manifest | None  # None for a trial's own file, which has no holdout and no attributes.
    notes: list[str]
    removed_arms: tuple[str, ...] = ()  # Numbered after `arms`.

    @property
    def all_arms(self) -> tuple[str, ...]:
        return self.arms + self.removed_arms

    def _columns(self, query: str, *parameters: object) -> Columns:
        return {
            name: np.asarray(column)
            for name, column in self.db.execute(query, parameters).fetchnumpy().items()
        }

    def weighted_sums(self) -> tuple[Floats, Floats, Floats]:
        """What `arm_effects` takes. A probability of 1 allowed no other arm, and so is left out."""
        cells = self._columns(
            "SELECT who, arm, fsum(1 / probability) AS weight, fsum(response / probability) AS total, "
            "count(*) AS count FROM responses WHERE probability < 1 AND comparable GROUP BY ALL"
        )
        tables = np.zeros((3, self.individuals, len(self.arms)))
        tables[:, cells["who"], cells["arm"]] = cells["count"], cells["weight"], cells["total"]
        return tables[0].sum(axis=1), tables[1], tables[2]

    def not_drawn(self) -> int:
        """How many comparable responses had a probability of 1."""
        return int(
            self._columns("SELECT count(*) AS n FROM responses WHERE comparable AND probability = 1")["n"][0]
        )

    def counts(self) -> Columns:
        """By period, arm and tenth of probability: all responses, those after another, and switches."""
        # With two arms, one probability gives the other, so all can be shown as that of the first.
        shown = "if(arm = 0, probability, 1 - probability)" if len(self.all_arms) == 2 else "probability"
        return self._columns(
            f"SELECT period, arm, least(floor(round({shown} * $1, 6)), $1 - 1)::INTEGER AS tenth, "
            "count(*) AS responses, count(before) AS followed, count(*) FILTER (arm <> before) AS switched "
            "FROM (SELECT period, arm, probability, "
            "lag(arm) OVER (PARTITION BY who ORDER BY period) AS before FROM responses) GROUP BY ALL",
            PROBABILITY_BINS,
        )

    def people(self) -> Columns:
        """Everyone in an export, in the group that they were drawn into."""
        return self._columns(
            """SELECT if("group" = 'policy', $2, list_position($1, first_arm) - 1) AS "group", total, """
            "outcomes, uncredited, first_period, coalesce(last_period, 0) AS last_period FROM people "
            "ORDER BY who",
            list(self.all_arms),
            POLICY,
        )

    def guardrail(self, metric: str) -> tuple[Floats, Ints]:
        """Everyone's total and number of outcomes in a guardrail of an export."""
        # By position, because DuckDB ignores the case of names and two metrics may differ only in that.
        assert self.manifest
        names = list(individual_columns(self.manifest.experiment))
        total, outcomes = (names.index(name) + 2 for name in guardrail_columns(metric))  # `who` is the first.
        found = self._columns(f"SELECT #{total} AS total, #{outcomes} AS outcomes FROM people ORDER BY who")
        return found["total"], found["outcomes"]

    def periods(self, until: int) -> Iterator[tuple[int, Columns]]:
        """Each period of an export in turn, with all its responses. Only a few are in memory at a time."""
        batches = self.db.execute(
            "SELECT min(period), max(period) FROM (SELECT period, sum(count(*)) OVER (ORDER BY period) // $2 "
            "AS batch FROM all_responses WHERE period <= $1 GROUP BY period) GROUP BY batch ORDER BY batch",
            (until, _BATCH_ROWS),
        ).fetchall()
        for first, last in batches:
            rows = self._columns(
                "SELECT period, who, arm, probability, response, outcomes, comparable FROM all_responses "
                "WHERE period BETWEEN $1 AND $2 ORDER BY period, who",
                first,
                last,
            )
            starts = np.flatnonzero(starts_of(rows["period"])).tolist()
            for start, stop in zip(starts, [*starts[1:], None], strict=True):
                yield int(rows["period"][start]), {name: column[start:stop] for name, column in rows.items()}

    def final_arms(self) -> Columns:
        """For an export, the attributes of those ever ranked, and their arm when they last were."""
        return self._columns(
            "SELECT last.arm, attributes FROM (SELECT who, arg_max(arm, period) AS arm FROM responses "
            "WHERE ranked GROUP BY who) AS last JOIN people USING (who) ORDER BY who"
        )


@contextmanager
def open_evidence(
    path: Path, names: dict[str, str] | None = None, where: dict[str, list[str]] | None = None
) -> Iterator[Evidence]:
    """A file with a manifest beside it is an export. `names` has a trial's own names for its columns."""
    files = Files.of(path)
    if files.manifest.exists() and (names or where):
        raise RitaError(f"{path} is an export, which is read whole. Leave out the column names and --where.")
    with database(frugal=True) as db:
        try:
            yield _exported(db, files) if files.manifest.exists() else _trial(db, path, names or {}, where)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise RitaError(
                f"Ran out of room while summing {path} ({str(error).splitlines()[0]}). Set TMPDIR to a "
                "folder with more free space."
            ) from None


def _exported(db: duckdb.DuckDBPyConnection, files: Files) -> Evidence:
    manifest = open_export(db, files)
    experiment = manifest.experiment
    removed = tuple(
        dict.fromkeys(offer.name for offer in manifest.offers if offer.name not in experiment.arms)
    )
    # From this period, every draw was among today's arms.
    settled_in = max(
        (
            offer.first_period if offer.removed_in is None else offer.removed_in + 1
            for offer in manifest.offers
        ),
        default=1,
    )
    # An override after the end comes too late to change any total.
    db.execute(
        "CREATE TABLE people AS SELECT row_number() OVER (ORDER BY individual) - 1 AS who, * FROM "
        "individuals ANTI JOIN (SELECT individual FROM exported_rows WHERE reason IN ('override', "
        "'released') AND period < $1) USING (individual)",
        [manifest.ended_in or manifest.periods + 1],
    )
    db.execute(
        "CREATE TABLE all_responses AS SELECT who, period, list_position($1, exported_rows.arm) - 1 AS arm, "
        """probability, response, exported_rows.outcomes, rank IS NOT NULL AS ranked, "group" = 'policy' """
        "AS on_policy, coalesce(decided_in, period) >= $2 AS comparable FROM exported_rows JOIN people "
        "USING (individual) WHERE response IS NOT NULL",
        [[*experiment.arms, *removed], settled_in],
    )
    db.execute("CREATE VIEW responses AS FROM all_responses WHERE on_policy")
    overridden = manifest.individuals - db.table("people").shape[0]
    notes = [f"Individuals left out because they were overridden: {overridden:,}."] if overridden else []
    if manifest.misexposed:
        notes.append(
            f"Records of people outside the experiment who got another arm than the default: "
            f"{manifest.misexposed:,}. They are in no figure, so the arms may not be comparable. "
            f"Check that the "
            "app delivers what lookups answer, and gives events the same attributes."
        )
    notes += _changes(manifest, settled_in)
    return Evidence(
        db, experiment.name, experiment.arms, manifest.individuals, manifest, manifest.notes + notes, removed
    )


def _changes(manifest: Manifest, settled_in: int) -> list[str]:
    """A note on each change of the policy or the arms."""
    notes = [
        f"The policy changed from {entry.old} to {entry.new} in period {entry.period:,}."
        for entry in manifest.log
        if entry.what == "policy"
    ]
    for offer in manifest.offers:
        if offer.removed_in is not None:
            notes.append(
                f"The arm {offer.name} was removed in period {offer.removed_in:,}. Its holdout is "
                f"compared only up to the period before, and does not set the verdict."
            )
        elif offer.first_period > 1:
            notes.append(
                f"The arm {offer.name} was added in period {offer.first_period:,}. Its holdout is compared "
                "only with those who joined from then on."
            )
    if settled_in > 1:
        notes.append(f"The figures within a period use only the draws from period {settled_in:,} on.")
    return notes


def _trial(
    db: duckdb.DuckDBPyConnection, path: Path, own: dict[str, str], where: dict[str, list[str]] | None
) -> Evidence:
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
    db.register("responses", {name: column[answered & usable] for name, column in given.items()})
    if left_out := columns["arm"].left_out:
        notes.append(f"Rows left out by --where: {left_out:,}.")
    if blank := len(answered) - int(answered.sum()):
        notes.append(f"Rows left out because their response is blank: {blank:,}.")
    return Evidence(db, path.name, tuple(arm_names), len(individuals), None, notes)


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
