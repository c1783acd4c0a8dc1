"""Input for a project whose experiments come, change and go while it runs."""

import json

from stream_rita.core.events.commands import Settings
from stream_rita.core.events.fields import Problem
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.project import Project, ProjectTable
from stream_rita.core.records import Record
from stream_rita.core.settings import Design, Metric
from tests.simulated.inputs import Upstream

ARMS = ["A", "B", "C", "D"]
METRICS = {"lessons": Metric(measure="sum"), "skill": Metric(measure="level", goal="minimize")}


class ProjectUpstream(Upstream):
    """Begins as the short form, and grows. It holds the designs that it last sent and were not refused."""

    COMMANDS = 10, 25

    def __init__(self, rng, broker, experiment, retention_days):
        super().__init__(rng, broker, experiment, retention_days)
        self._project = Project.of(experiment)
        self._timeline = Timeline.at_start(Settings(self._project))
        self._designs = {experiment.name: experiment.model_dump(include=set(Design.model_fields))}

    def _event(self, name):
        rng = self._rng
        if rng.random() < 0.2:
            return super()._event(name)
        if rng.random() < 0.2:
            count = rng.randint(1, 3)
            batch = {
                "type": "batch",
                "individual": [name] * count,
                "id": [rng.randrange(30) for _ in range(count)],
                "values": {
                    key: rng.choices([0, 0.5, 1, None, "bad"], k=count) for key in ("value", *METRICS)
                },
                "arms": {key: {0: rng.choice(each["arms"])} for key, each in self._designs.items()},
            }
            return json.dumps(batch).encode()
        event = {
            "values": {key: rng.randrange(9) / 8 for key in ("value", *METRICS) if rng.random() < 0.7},
            "arms": {
                key: rng.choice(each["arms"]) for key, each in self._designs.items() if rng.random() < 0.5
            },
            "attributes": {"course": rng.choice(["fr", "fr", "es"])},
            "id": rng.randrange(30),
            "type": rng.choice(["outcome"] * 5 + ["enroll"]),
        }
        return json.dumps(
            {"individual": name} | {key: x for key, x in event.items() if rng.random() < 0.8}
        ).encode()

    def _random_command(self):
        rng = self._rng
        if len(self._designs) < 2 or rng.random() < 0.35:
            return self._changed_settings()
        name = rng.choice(list(self._designs))
        arms, on = self._designs[name]["arms"], {"experiment": name}
        commands = [
            *[{"type": "boundary", "experiment": "*"}] * 4,
            {"type": "boundary", "discard": rng.random() < 0.3} | on,
            {"type": rng.choice(["pause", "resume"])} | on,
            *[{"type": "on" if self._timeline.of(name).is_off else "off"} | on] * 2,
            *[
                {"type": "override", "individual": rng.choice(self.names), "arm": rng.choice([*arms, None])}
                | on
            ]
            * 2,
            {"type": "forget", "individual": rng.choice(self.names)},
            {"type": "end", "arm": rng.choice([*arms, "best"])} | on,
        ]
        self._is_accepted(command := json.dumps(rng.choice(commands)).encode())
        return command

    def _is_accepted(self, command):
        return not isinstance(self._timeline.accept(Record(0, 0, self._broker.now_ms, command)), Problem)

    def _changed_settings(self):
        rng, designs = self._rng, self._designs.copy()
        name = rng.choice(list(designs))
        if len(designs) < 2 or rng.random() < 0.25:
            designs[f"added-{len(self._timeline.lifecycles)}"] = self._new_design()
        elif ended := [key for key in designs if self._timeline.of(key).ended]:
            del designs[ended[0]]
        else:
            arms = list(designs[name]["arms"])
            designs[name] = designs[name] | rng.choice(
                [
                    {"traffic": rng.choice([0, 0.3, 0.5])},
                    {"eligible": rng.choice([{}, {"course": "fr"}])},
                    {"enroll": rng.choice(["outcome", "exposure"])},
                    {"policy": "rita" if len(arms) == 2 and rng.random() < 0.5 else "pooled"},
                    {
                        "guardrails": [key for key in METRICS if key != designs[name]["metric"]][
                            : rng.randint(0, 2)
                        ]
                    },
                    *[{"arms": sorted({*arms, rng.choice(ARMS)}), "policy": "pooled"}] * 2,
                    *[{"arms": [arms[0], *arms[2:]] if len(arms) > 2 else arms}] * 3,
                ]
            )
        project = self._project
        table = ProjectTable(name=project.name, shards=project.shards, salt=project.salt)
        # The short form's bounds and caliper need not suit another policy.
        plain = {"bounds": (0.05, 0.95), "caliper": None}
        # The context follows the arms, so it changes with them and takes no random number.
        contexts = {3: ["course"], 4: []}
        resolved = {
            key: Design(**each | plain | {"context": contexts.get(len(each["arms"]))})
            for key, each in designs.items()
        }
        settings = Settings(
            Project.resolved(table, project.metrics | METRICS, resolved), retention_days=self._retention_days
        )
        if self._is_accepted(settings.encode()):
            self._designs = designs
        return settings.encode()

    def _new_design(self):
        rng = self._rng
        metric, *others = rng.sample(["value", *METRICS], 3)
        arms = ARMS[: rng.choice([2, 3, 3])]
        return {
            "arms": arms,
            "policy": "rita" if len(arms) == 2 else "pooled",
            "metric": metric,
            "guardrails": others[: rng.randint(0, 2)],
            "holdout": rng.choice([0, 0.3]),
            "enroll": rng.choice(["outcome", "outcome", "exposure"]),
        } | rng.choice([{}, {}, {"layer": "lesson", "traffic": 0.5}])
