"""The `show` command, which explains one individual's state."""

from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    aligned,
    checked_individual,
    chosen,
    connect,
    listed,
    print_json,
    printable,
)
from stream_rita.core.errors import RitaError
from stream_rita.core.words import counted_noun

if TYPE_CHECKING:
    from stream_rita.core.state.profile import Profile


def show(
    individual: Annotated[str, typer.Argument(callback=checked_individual)],
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="Only this experiment.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show an individual's state in each experiment, and why they are on their arm."""
    import msgspec

    from stream_rita.backends.individuals import look_for
    from stream_rita.core.state.explaining import NOT_ENROLLED, why_of
    from stream_rita.core.state.profile import profiles_of

    connection = connect(config)
    known = look_for(connection, individual)
    timeline = known.header.state.timeline
    if experiment is not None and experiment not in timeline.project.experiments:
        chosen(connection.timeline(), experiment)  # It may be newer than the checkpoint.
    profiles = profiles_of(known.header.state, individual, known.record) if known.record else {}
    if experiment is not None:
        profiles = {name: profile for name, profile in profiles.items() if name == experiment}
    if not profiles:
        where = f" in {experiment}" if experiment else ""
        raise RitaError(f"{printable(individual)} is not enrolled{where}: {NOT_ENROLLED[known.status]}")
    if as_json:
        plain = {
            name: msgspec.structs.asdict(each) | {"why": why_of(each)} for name, each in profiles.items()
        }
        # Without --experiment, the top level is that of the experiment with the project's name.
        top = plain.get(experiment or timeline.project.name, {"individual": individual})
        print_json(top if experiment else top | {"experiments": plain})
        return
    named = list(timeline.project.experiments) != [timeline.project.name]
    parts = [_describe(each, named) for each in profiles.values()]
    if not experiment and (others := [each.name for each in timeline.live if each.name not in profiles]):
        parts.append(f"They have not entered {listed(others)}.")
    typer.echo("\n\n".join(parts))


def _describe(profile: "Profile", named: bool) -> str:
    from stream_rita.core.state.explaining import estimates_of, why_of

    def by_arm(figures: dict[str, float]) -> str:
        return ", ".join(f"{printable(arm)} {figure:g}" for arm, figure in figures.items())

    now, life = profile.open_period, profile.lifetime
    closed = counted_noun(life.outcomes, "outcome")
    rows = {
        "Individual": printable(profile.individual),
        **({"Experiment": profile.experiment} if named else {}),
        "Arm": f"{printable(profile.arm)}, from period {profile.period}" + ", a switch" * profile.switched,
        "Why": printable(why_of(profile)),
        "Probabilities": by_arm(profile.probabilities),
        "Usual rank": by_arm(profile.merits),
        **{f"Estimate on {printable(arm)}": words for arm, words in estimates_of(profile).items()},
        "Open period": f"{now.outcomes:,} credited, total {now.total:g}; {now.uncredited:,} uncredited",
        "Closed periods": f"{closed}, total {life.total:g}; {life.uncredited:,} uncredited",
        "Enrolled": f"in period {profile.first_period}" if profile.first_period else "no",
    }
    for metric, totals in profile.guardrails.items():
        rows[f"Guardrail {metric}"] = f"{totals.outcomes:,} in closed periods, total {totals.total:g}"
    if profile.level is not None:
        rows["Level"] = f"{profile.level:g}"
    if profile.attributes:
        rows["Attributes"] = printable(
            ", ".join(f"{key} = {value}" for key, value in profile.attributes.items())
        )
    return aligned(rows)
