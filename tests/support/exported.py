"""Exports of simulated experiments, made by the real exporter without servers."""

import json

from stream_rita.analysis.export import write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import roster_of
from stream_rita.core.formats.history import unpack_block
from stream_rita.study.simulation import SimulatedClose, experiment_for, steps
from stream_rita.study.worlds import Realisation


def history_of(*outputs):
    """The blocks that a worker adds to `.history` for these decisions and closes."""
    blocks = []
    for output in outputs:
        for part in output.outputs if isinstance(output, SimulatedClose) else [output]:
            blocks += map(unpack_block, getattr(part, "history", part).encode())
    return blocks


def simulate(world, attributes=lambda number, group: {"G": group}, **settings):
    """The shard at the end, and its history."""
    realisation, history = Realisation(world, seed=1), []
    for step in steps(realisation, experiment_for(world, **settings)):
        history += history_of(*filter(None, [step.enrolled, step.closed]))
    for number, group in enumerate(realisation.groups.tolist()):
        step.shard.population.attributes[number] = json.dumps(attributes(number, group)).encode()
    return step.shard, history


def export_shard(path, shard, history):
    write_export(
        Files.of(path), roster_of([shard], part_of(shard).lifecycle.name, lambda: history), history, []
    )
    return path


def part_of(shard):
    """Its one experiment."""
    (part,) = shard.experiments.values()
    return part
