"""What a report is made from: an export, or a trial's own file. DuckDB sums the rows, which may be many."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

from stream_rita.analysis.export_files import Files, Manifest, open_export
from stream_rita.backends.files.database import database
from stream_rita.backends.files.tables import open_columns
from stream_rita.core.arrays import Columns, Floats
from stream_rita.core.closing.summary import PROBABILITY_BINS
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.estimates import POLICY
from stream_rita.core.policies.pooled import MOST_ARMS
from stream_rita.core.settings import VALUE_LIMIT

_LEAST_PROBABILITY = 1e-9
_LAST_PERIOD = 10**9


@dataclass(frozen=True)
class Evidence:
    """The table `responses` has those outside the holdout, with individuals and arms as numbers from 0."""

    db: duckdb.DuckDBPyConnection
    title: str
    arms: tuple[str, ...]
    individuals: int
    manifest: Manifest | None  # None for a trial's own file, which has no holdout and no attributes.
    notes: list[str]

    def _columns(self, query: str, *parameters: object) -> Columns:
        return {
            name: np.asarray(column)
            for name, column in self.db.execute(query, parameters).fetchnumpy().items()
        }

    def weighted_sums(self) -> tuple[Floats, Floats, Floats]:
        """What `arm_effects` takes. A probability of 1 gave no other arm a chance, and so is left out."""
        cells = self._columns(
            "SELECT who, arm, fsum(1 / probability) AS weight, fsum(response / probability) AS total, "
            "count(*) AS count FROM responses WHERE probability < 1 GROUP BY ALL"
        )
        tables = np.zeros((3, self.individuals, len(self.arms)))
        tables[:, cells["who"], cells["arm"]] = cells["count"], cells["weight"], cells["total"]
        return tables[0].sum(axis=1), tables[1], tables[2]

    def counts(self) -> Columns:
        """Responses by period, arm and tenth of probability, with those that follow one, and that switch."""
        # With two arms, one probability gives the other, so all can be shown as that of the first.
        chance = "if(arm = 0, probability, 1 - probability)" if len(self.arms) == 2 else "probability"
        return self._columns(
            f"SELECT period, arm, least(floor(round({chance} * $1, 6)), $1 - 1)::INTEGER AS tenth, "
            "count(*) AS responses, count(before) AS followed, count(*) FILTER (arm <> before) AS switched "
            "FROM (SELECT period, arm, probability, "
            "lag(arm) OVER (PARTITION BY who ORDER BY period) AS before FROM responses) GROUP BY ALL",
            PROBABILITY_BINS,
        )

    def totals(self, joined_before: int) -> Columns:
        """Everyone in an export who enrolled before this period, in the group that they were drawn into."""
        return self._columns(
            """SELECT if("group" = 'holdout', list_position($1, first_arm) - 1, $2) AS "group", total, """
            "outcomes, uncredited, coalesce(last_period, 0) AS last_period FROM individuals "
            "WHERE first_period < $3 ORDER BY individual",
            list(self.arms),
            POLICY,
            joined_before,
        )

    def final_arms(self) -> Columns:
        """For an export, the attributes of those ever ranked, and their arm when they last were."""
        return self._columns(
            "SELECT last.arm, attributes FROM (SELECT who, arg_max(arm, period) AS arm FROM responses "
            "WHERE ranked GROUP BY who) AS last JOIN individuals ON who = individuals.rowid "
            "ORDER BY individual"
        )


@contextmanager
def open_evidence(path: Path) -> Iterator[Evidence]:
    """A file with a manifest beside it is an export."""
    files = Files.of(path)
    with database(frugal=True) as db:
        try:
            yield _exported(db, files) if files.manifest.exists() else _trial(db, path)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise RitaError(
                f"Ran out of room while summing {path} ({str(error).splitlines()[0]}). Set TMPDIR to a "
                "folder with more free space."
            ) from None


def _exported(db: duckdb.DuckDBPyConnection, files: Files) -> Evidence:
    manifest = open_export(db, files)
    experiment = manifest.experiment
    db.execute(
        "CREATE TABLE responses AS SELECT individuals.rowid AS who, period, "
        "list_position($1, exported_rows.arm) - 1 AS arm, probability, response, rank IS NOT NULL AS ranked "
        """FROM exported_rows JOIN individuals USING (individual) WHERE "group" = 'policy' """
        "AND response IS NOT NULL",
        [list(experiment.arms)],
    )
    return Evidence(db, experiment.name, experiment.arms, manifest.individuals, manifest, manifest.notes)


def _trial(db: duckdb.DuckDBPyConnection, path: Path) -> Evidence:
    with open_columns(path, ["individual", "period", "arm", "probability", "response"]) as columns:
        (individuals, who), (arm_names, arms) = columns["individual"].ids(), columns["arm"].labels()
        periods, probabilities = columns["period"].numbers(), columns["probability"].numbers()
        responses = columns["response"].numbers(may_be_blank=True)
        columns["period"].refuse(
            (periods != np.floor(periods)) | (periods < 0) | (periods > _LAST_PERIOD),
            f"is not a period. Number the periods with whole numbers from 0 to {_LAST_PERIOD:,}.",
        )
        columns["probability"].refuse(
            (probabilities < _LEAST_PROBABILITY) | (probabilities > 1),
            "is not usable. Give the chance of the arm received, above 0 and up to 1, such as 0.6.",
        )
        columns["response"].refuse(
            np.abs(responses) > VALUE_LIMIT, f"is beyond {VALUE_LIMIT:g}. Use a larger unit."
        )
        repeated = np.ones(len(who), bool)
        repeated[np.unique(who * (_LAST_PERIOD + 1) + periods.astype(np.int64), return_index=True)[1]] = False
        columns["individual"].refuse(
            repeated, "has an earlier row for the same period. Keep one row for each period."
        )
    if len(arm_names) > MOST_ARMS:
        first = ", ".join(repr(arm[:30]) for arm in arm_names[:12])
        raise RitaError(
            f"{path} has {len(arm_names):,} different arms, and a report takes up to {MOST_ARMS}. Check the "
            f"spelling in the column 'arm', which begins {first}."
        )
    given = {"who": who, "period": periods.astype(np.int64), "arm": arms, "probability": probabilities}
    answered = ~np.isnan(responses)
    db.register(
        "responses", {name: column[answered] for name, column in (given | {"response": responses}).items()}
    )
    blank = len(answered) - int(answered.sum())
    notes = [f"Rows left out because their response is blank: {blank:,}."] if blank else []
    return Evidence(db, path.name, tuple(arm_names), len(individuals), None, notes)
