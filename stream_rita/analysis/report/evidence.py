"""What a report is made from, whether that is a live experiment, an export or a trial's own file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from stream_rita.analysis.export_files import Manifest
from stream_rita.core.arrays import Columns
from stream_rita.core.estimates.activity import POLICY


@dataclass(frozen=True)
class Evidence:
    """The data behind a report, in which individuals and arms are numbers from 0.

    `batches` yields the responses in order of period, and never splits a period. Its columns are `period`,
    `who`, `arm`, `probability`, `response`, and `comparable`, which says that the arm was drawn from among
    today's arms. An experiment's also have `outcomes` and `ranked`. Overridden individuals are left out.
    """

    title: str
    arms: tuple[str, ...]
    individuals: int
    notes: list[str]
    batches: Callable[[], Iterator[Columns]]
    manifest: Manifest | None = None  # None for a trial's own file, which has none of the following.
    people: Columns = field(default_factory=dict)  # The export's table of individuals. `group` is a number.
    removed_arms: tuple[str, ...] = ()  # Numbered after `arms`.

    @property
    def all_arms(self) -> tuple[str, ...]:
        return self.arms + self.removed_arms


def evidence_of(manifest: Manifest, people: Columns, batches: Callable[[], Iterator[Columns]]) -> Evidence:
    """Takes the table of individuals without the overridden, and responses with `decided_in`."""
    experiment, arms = manifest.experiment, all_arms_of(manifest)
    # From this period, every draw was among today's arms.
    settled_in = max(
        (each.first_period if each.removed_in is None else each.removed_in + 1 for each in manifest.offers),
        default=1,
    )
    groups, held_out = np.full(len(people["group"]), POLICY), np.flatnonzero(people["group"] != "policy")
    groups[held_out] = list(map(arms.index, people["first_arm"][held_out]))
    return Evidence(
        title=experiment.name,
        arms=experiment.arms,
        individuals=manifest.individuals,
        notes=[*manifest.notes, *_left_out(manifest, len(groups)), *_changes(manifest, settled_in)],
        batches=lambda: (rows | {"comparable": rows["decided_in"] >= settled_in} for rows in batches()),
        manifest=manifest,
        people=people | {"group": groups},
        removed_arms=arms[len(experiment.arms) :],
    )


def all_arms_of(manifest: Manifest) -> tuple[str, ...]:
    """Today's arms, and then those that were removed."""
    return tuple(dict.fromkeys([*manifest.experiment.arms, *(offer.name for offer in manifest.offers)]))


def overrides_count_before(manifest: Manifest) -> int:
    """An override from this period on comes too late to change any total, and so leaves nobody out."""
    return manifest.ended_in or manifest.periods + 1


def _left_out(manifest: Manifest, counted: int) -> Iterator[str]:
    if overridden := manifest.individuals - counted:
        yield f"Individuals left out because they were overridden: {overridden:,}."
    if manifest.misexposed:
        yield (
            "Records of people outside the experiment who got another arm than the default: "
            f"{manifest.misexposed:,}. They are in no figure, so the arms may not be comparable. "
            "Check that the app delivers what lookups answer, and gives events the same attributes."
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
                "compared only up to the period before, and does not set the verdict."
            )
        elif offer.first_period > 1:
            notes.append(
                f"The arm {offer.name} was added in period {offer.first_period:,}. Its holdout is compared "
                "only with those who joined from then on."
            )
    if settled_in > 1:
        notes.append(f"The figures within a period use only the draws from period {settled_in:,} on.")
    return notes
