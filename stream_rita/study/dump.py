"""Reads a dump of the app's topic, one record a line, with the mapping and the code that will relay it."""

import gzip
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.decoding import Vocabulary
from stream_rita.core.events.fields import Problem
from stream_rita.core.mapping.events import NOT_JSON
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.core.settings import VALUE
from stream_rita.study.logfile import OutcomeLog, cut_into_periods, parse_duration

_BATCH_LINES = 20_000
_NO_TIME = Problem("missing_field", "`time` is missing, and a dump has no Kafka timestamp to stand in for it")
_NOT_A_LINE = "it is not JSON in UTF-8. Save the dump with one whole record on each line"


def read_dump(
    path: str | Path, settings: Settings, metric: str, *, period: str = "1d", skip_missing: bool = False
) -> OutcomeLog:
    """Reads one metric's outcomes. An event that the relay would reject raises, unless `skip_missing`."""
    period_ms, mapper, skipped = parse_duration(period), _mapper(settings, metric), Counter[str]()
    rows: list[tuple[str, float, float, int]] = []
    seen: set[tuple[str, str]] = set()
    for first, lines in _batches(Path(path)):
        mapped = mapper.map(lines)
        mapped.check_as_worker(mapper.vocabulary)
        problems = dict(mapped.problems)
        events = mapped.batch.events(range(len(mapped.copied)), settings.project.name)
        for number, time_s, event in zip(
            mapped.copied.tolist(), mapped.times_s.tolist(), events, strict=True
        ):
            who, event_id = str(event["individual"]), str(event.get("id", ""))
            if math.isnan(time_s):
                problems[number] = _NO_TIME
            elif event_id and (who, event_id) in seen:
                skipped["repeated"] += 1
            else:
                seen.add((who, event_id))
                rows.append((who, time_s, float(event["value"]), first + mapped.records[number]))
        if problems and not skip_missing:
            number, problem = min(problems.items())
            why = _NOT_A_LINE if problem == NOT_JSON else f"{problem.detail}. Correct the mapping"
            raise RitaError(f"{path}, line {first + mapped.records[number]}: {why}, or give --skip-missing.")
        skipped += Counter({"not matching": mapped.skipped})
        skipped += Counter(problem.reason for problem in problems.values())
    if not rows:
        raise RitaError(f"{path} has no usable event of the metric {metric}. Check its `where` and `value`.")
    names, times_s, values, numbers = zip(*rows, strict=True)
    individuals, codes = np.unique(np.array(names, object), return_inverse=True)
    times_ms = np.round(np.array(times_s) * 1e6).astype(np.int64) // 1000
    return cut_into_periods(
        individuals, codes, times_ms, np.array(values), None, np.array(numbers), period_ms, skipped
    )


def _mapper(settings: Settings, metric: str) -> Mapper:
    """Maps only this metric. Arms are left out, because this project did not draw those in the dump."""
    source, project = settings.source, settings.project
    if source is None or metric not in source.metrics or source.fields.time is None:
        raise RitaError(f"A dump needs a [source] with `fields.time`, and a `value` for the metric {metric}.")
    fields = source.fields.model_copy(update={"arm": None, "arms": None})
    own = source.model_copy(
        update={"fields": fields, "attributes": {}, "metrics": {VALUE: source.metrics[metric]}}
    )
    return Mapper(Vocabulary(project.name, {VALUE: project.metrics[metric]}, ()), own)


def _batches(path: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Each batch of lines, with the number of its first."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            first = 1
            while lines := [line.strip() for line in islice(file, _BATCH_LINES)]:
                yield first, lines
                first += len(lines)
    except (OSError, EOFError, zlib.error) as error:
        raise RitaError(f"Cannot read {path}: {error}. Name a file with one JSON record a line.") from None
