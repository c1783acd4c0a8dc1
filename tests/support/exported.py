"""Exports of simulated experiments, made by the real exporter without servers."""

import json

from stream_rita.analysis.export import write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import Snapshot
from stream_rita.study.simulation import experiment_for, steps
from stream_rita.study.worlds import Realisation


def simulate(world, attributes=lambda number, group: {"G": group}, **settings):
    """The shard at the end, and the records of `.decisions` in batches."""
    realisation, batches = Realisation(world, seed=1), []
    for step in steps(realisation, experiment_for(world, **settings)):
        for decisions in filter(None, [step.enrolled, *step.closed.decisions]):
            batches += [values for _, values in decisions.encode()]
    for number, group in enumerate(realisation.groups.tolist()):
        step.shard.population.attributes[number] = json.dumps(attributes(number, group)).encode()
    return step.shard, batches


def export_shard(path, shard, batches):
    write_export(Files.of(path), Snapshot(shard.state, [shard.population], 0), batches, [])
    return path
