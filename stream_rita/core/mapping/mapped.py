"""What a mapping made of some of an app's records: a batch of the copied events, and the fates of the
rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.events.batches import Batch
from stream_rita.core.events.decoding import Vocabulary, check_events
from stream_rita.core.events.fields import MILLISECONDS_FROM, Problem
from stream_rita.core.events.parsing import from_batch

_LATEST_S = MILLISECONDS_FROM - 1  # A larger number would be read as milliseconds.


@dataclass
class Mapped:
    """Each event is named by its number. Any that is not named here is skipped."""

    records: Sequence[int]  # The record that each event came from, by its place among those given.
    copied: Ints
    batch: Batch  # The events of `copied`. It has no times until `date` is called.
    times_s: Floats  # Their own, or NaN.
    no_arm: list[int]  # They match, but the app delivered no arm, so they are outside the experiment.
    problems: dict[int, Problem]  # Of the rejected events. They quote nothing from the event.
    # Further problems, such as one metric of an event that is copied.
    bad_parts: list[tuple[int, Problem]] = field(default_factory=list)

    @property
    def skipped(self) -> int:
        return len(self.records) - len(self.copied) - len(self.no_arm) - len(self.problems)

    @property
    def rejections(self) -> list[tuple[int, Problem]]:
        return [*self.problems.items(), *self.bad_parts]

    @property
    def copied_records(self) -> list[int]:
        numbers = self.copied.tolist()
        return numbers if isinstance(self.records, range) else [self.records[number] for number in numbers]

    def date(self, timestamps_ms: Ints) -> None:
        """Caps each copied event's time at its source record's timestamp, which also stands in for none.

        The worker caps a time too, but at the moment of copying, which is late if the relay is behind.
        """
        # A record without a timestamp has -1, and a very small one is a producer's mistake.
        limits_s = np.where(timestamps_ms >= MILLISECONDS_FROM, timestamps_ms / 1000, np.nan)
        seconds = np.fmin(self.times_s, limits_s).clip(max=_LATEST_S)
        seconds[self.batch.exposures] = np.nan
        times = seconds.astype(object)
        times[np.isnan(seconds)] = None
        self.batch.time = times.tolist()

    def check_as_worker(self, vocabulary: Vocabulary) -> None:
        """Also rejects what the worker would under these settings."""
        raw, numbers = from_batch(self.batch, vocabulary.names), self.copied.tolist()
        checked = check_events(raw, np.zeros(len(numbers), np.int64), vocabulary)
        self.bad_parts += [(numbers[at], problem) for at, problem in checked.bad_entries]
        self.problems |= {numbers[at]: problem for at, problem in checked.problems.items()}
        self.leave_out_rejected()

    def leave_out_rejected(self) -> None:
        if self.problems and (rejected := np.isin(self.copied, list(self.problems))).any():
            self.copied, self.times_s = self.copied[~rejected], self.times_s[~rejected]
            self.batch = self.batch.split(rejected.view(np.uint8))[0] if len(self.copied) else Batch([])
