"""Shares out each layer's buckets, so that nobody is in two of its running experiments."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from stream_rita.core.arrays import Mask
from stream_rita.core.events.commands import Ranges, Settings
from stream_rita.core.events.lifecycle import Lifecycle, refusal
from stream_rita.core.project import buckets_of
from stream_rita.core.settings import BUCKETS


def reserve(settings: Settings, lifecycles: Mapping[str, Lifecycle], must_fit: bool) -> dict[str, Ranges]:
    """The ranges of every running experiment under these settings. What it had stays reserved, in order.

    Unless all `must_fit`, an experiment for which its layer has no room gets no more.
    """
    running = {
        name: experiment
        for name, experiment in settings.project.experiments.items()
        if name not in lifecycles or lifecycles[name].ended is None
    }
    reserved: dict[str, Ranges] = {}
    taken: dict[str, Mask] = {}  # By layer. An experiment without one has a layer of its own.
    layers = {name: experiment.layer or f"of {name}" for name, experiment in running.items()}
    for name, layer in layers.items():
        before = lifecycles[name].ranges if name in lifecycles else []
        reserved[name] = ranges = settings.ranges.get(name, before)
        used = taken.setdefault(layer, np.zeros(BUCKETS, bool))
        for start, end in ranges:
            if ranges[: len(before)] != before or not 0 <= start < end <= BUCKETS or used[start:end].any():
                raise refusal(
                    f"the ranges of {name} clash with those reserved; run `stream-rita apply` again"
                )
            used[start:end] = True
    for name, layer in layers.items():
        wanted = buckets_of(running[name]) - sum(end - start for start, end in reserved[name])
        if wanted > 0:
            free = np.flatnonzero(~taken[layer])[:wanted]
            if len(free) < wanted:
                if not must_fit:
                    continue
                raise refusal(
                    f"the layer {layer} has {len(free) / BUCKETS:.2%} left, and {name} needs "
                    f"{wanted / BUCKETS:.2%} more. "
                    "An experiment keeps the most traffic that it has had until it ends, so lower "
                    "this one, or end another"
                )
            taken[layer][free] = True
            edges = [0, *(np.flatnonzero(np.diff(free) > 1) + 1).tolist(), wanted]
            reserved[name] = [
                *reserved[name],
                *((int(free[a]), int(free[b - 1]) + 1) for a, b in pairwise(edges)),
            ]
    return reserved


def open_buckets(lifecycle: Lifecycle) -> Mask:
    """The buckets from which individuals may enter now: the first of those reserved, or all after the end."""
    is_open, left = np.full(BUCKETS, lifecycle.ended is not None), buckets_of(lifecycle.experiment)
    for start, end in lifecycle.ranges:
        is_open[start : min(end, start + left)] = True
        left = max(left - (end - start), 0)
    return is_open
