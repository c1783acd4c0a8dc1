from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    aligned,
    checked_individual,
    connect,
    print_json,
    printable,
)
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.core.state.profile import Profile

_NOT_ENROLLED = {
    "forgotten": "they were forgotten. Their outcomes are dropped until an `enroll` event brings them back.",
    "enrolled": (
        "they are known, but have not been exposed to it, or are not eligible or outside its traffic."
    ),
    "unknown": "they have sent nothing, or came in the last few seconds. Check the id's spelling.",
}
_WHY = {
    "enrolled": "It is their first arm, drawn with equal probabilities.",
    "policy": "The policy drew it with probability {probability:g}, after {result}.",
    "caliper": "It was drawn with probability {probability:g}, after {result}. No other arm was clearly "
    "better for them, so the caliper made a switch as rare as the bounds allow.",
    "unranked": "Their last period had too few responses to rank, so their arm stands.",
    "holdout": "They are in the holdout, and keep the arm of their one draw.",
    "paused": "The experiment was paused when their last period closed, so their arm stands.",
    "discarded": "Their last period was discarded, so their arm stands.",
    "override": "An operator put them on it. `stream-rita override INDIVIDUAL --clear` hands them back.",
    "released": "Their override was cleared. Its arm stands until they are next ranked.",
    "redrawn": "Their arm was removed, so another was drawn, with equal probabilities.",
    "ended": "The experiment has ended, and this is their final arm.",
}


def show(
    individual: Annotated[str, typer.Argument(callback=checked_individual)],
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="Only this experiment.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show an individual's state in each experiment, and why they are on their arm."""
    import msgspec

    from stream_rita.admin.individuals import look_for
    from stream_rita.core.state.profile import profiles_of

    known = look_for(connect(config), individual)
    timeline = known.header.state.timeline
    named = timeline.of(experiment).name if experiment else None
    profiles = profiles_of(known.header.state, individual, known.record) if known.record else {}
    if not profiles or (named and named not in profiles):
        where = f" in {named}" if named else ""
        raise RitaError(f"{printable(individual)} is not enrolled{where}: {_NOT_ENROLLED[known.status]}")
    shown = [profiles[named]] if named else list(profiles.values())
    if as_json:
        plain = {each.experiment: msgspec.structs.asdict(each) | {"why": _why(each)} for each in shown}
        # Without --experiment, the top level is that of the experiment with the project's name.
        top = plain.get(named or timeline.project.name, {"individual": individual})
        print_json(top if named else top | {"experiments": plain})
    else:
        typer.echo("\n\n".join(_describe(each, several=len(timeline.live) > 1) for each in shown))


def _why(profile: "Profile") -> str:
    result = ""
    if profile.rank is not None:
        arm = printable(profile.previous_arm)
        result = f"a response of {profile.response:g} on {arm} ranked {profile.rank:.3g} (1 is best)"
    why = _WHY[profile.reason].format(probability=profile.probability, result=result)
    why += " They have not entered the experiment, and are in none of its figures." * (not profile.entered)
    return why + " The experiment is switched off, so for now they get its default arm." * profile.off


def _describe(profile: "Profile", several: bool) -> str:
    def by_arm(figures: dict[str, float]) -> str:
        return ", ".join(f"{printable(arm)} {figure:g}" for arm, figure in figures.items())

    now, life = profile.open_period, profile.lifetime
    rows = {
        "Individual": printable(profile.individual),
        **({"Experiment": profile.experiment} if several else {}),
        "Arm": f"{printable(profile.arm)}, from period {profile.period}" + ", a switch" * profile.switched,
        "Why": _why(profile),
        "Probabilities": by_arm(profile.probabilities),
        "Usual rank": by_arm(profile.merits),
        "Open period": f"{now.outcomes:,} credited, total {now.total:g}; {now.uncredited:,} uncredited",
        "Closed periods": f"{life.outcomes:,} outcomes, total {life.total:g}; {life.uncredited:,} uncredited",
        "Enrolled": f"in period {profile.first_period}",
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
