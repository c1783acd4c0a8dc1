"""The results of `simulate`, for a terminal."""

from typing import TYPE_CHECKING

from stream_rita.cli.common import printable
from stream_rita.core.words import counted_noun
from stream_rita.study.comparison import Mean, WorldComparison
from stream_rita.study.comparison.results import Behaviour
from stream_rita.study.paper.claims import ENOUGH_SEEDS, Reproduction

if TYPE_CHECKING:
    from stream_rita.study.forecast.scenarios import Forecast, Prospect


def _table(*rows: list[str]) -> list[str]:
    """Set off by blank lines, with all but the first column aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]
    return ["", *lines, ""]


def _decimals(largest: float) -> int:
    """Enough to show three digits of the largest value in a column."""
    return max(2 - int(f"{largest:e}".partition("e")[2]), 0)


def _mean(mean: Mean, decimals: int, sign: str = "") -> str:
    return f"{mean.mean:{sign}z.{decimals}f}" + (
        "" if mean.error is None else f" ({mean.error:.{decimals}f})"
    )


def comparison(result: WorldComparison) -> list[str]:
    behaviours = [system.behaviour for system in result.systems.values() if system.behaviour]
    columns, notes = _behaviour(behaviours, result.settings.measure) if behaviours else _regret(result)
    header = ["System", *columns, "Switch rate", *(f"On {printable(arm)}" for arm in result.settings.arms)]
    rows = [
        [printable(name), *cells, f"{system.switch_rate:.3f}", *map("{:.0%}".format, system.shares.values())]
        for (name, system), *cells in zip(result.systems.items(), *columns.values(), strict=True)
    ]
    lines = [
        printable(result.verdict),
        *_table(header, *rows),
        f"Individuals: {result.individuals:,}. Periods: {result.periods:,}. Seeds: {result.seeds:,}.",
        *notes,
    ]
    if result.average_effects:
        effects = ", ".join(
            f"{printable(arm)} {_mean(mean, 3)}" for arm, mean in result.average_effects.items()
        )
        lines.append(f"Longitudinal RCT, first seed: average response a period is {effects}.")
    if result.diagnosis == []:
        lines.append("Diagnosis, first seed: the attribute or the last arm does not vary.")
    for found in result.diagnosis or ():
        link = "goes with" if found.significant else "shows no link to"
        evidence = f"p = {found.adjusted_p_value:.2g}"
        lines.append(f"Diagnosis, first seed: {found.attribute} {link} the last arm ({evidence}).")
        for level in found.levels:
            on_each = ", ".join(f"{printable(arm)} {share:.0%}" for arm, share in level.shares.items())
            lines.append(f"  {found.attribute} = {level.value}: {on_each}")
    return lines


def _regret(result: WorldComparison) -> tuple[dict[str, list[str]], list[str]]:
    """The columns, and the notes below them."""
    systems = result.systems.values()
    decimals = _decimals(max(system.regret.mean for system in systems)) + 1
    columns = {
        "Gain": [_mean(system.gain, decimals, "+") for system in systems],
        "Regret": [_mean(system.regret, decimals) for system in systems],
    }
    return columns, [
        "Gain is over rct and regret is behind the oracle, per individual, with standard errors over seeds.",
        f"Keeping every arm at the lower bound costs a regret of {result.regret_floor:.{decimals}f}.",
    ]


def _behaviour(found: list[Behaviour], measure: str) -> tuple[dict[str, list[str]], list[str]]:
    scores = [each.mean_response if measure == "mean" else each.total for each in found]
    decimals = _decimals(max(abs(score.mean) for score in scores)) + 1
    columns = {
        "Mean response" if measure == "mean" else "Total": [_mean(score, decimals) for score in scores],
        "Responses": [f"{each.responses.mean:.1f}" for each in found],
        "Outcomes": [f"{each.outcomes.mean:.1f}" for each in found],
        "Stayed": [f"{each.stayed.mean:.0%}" for each in found],
    }
    if largest := max(abs(each.skill.mean) for each in found):
        columns["Skill"] = [f"{each.skill.mean:z.{_decimals(largest)}f}" for each in found]
    return columns, ["Counts, totals and skill are per individual. Brackets hold standard errors over seeds."]


def reproduction(result: Reproduction) -> list[str]:
    rows = [
        [
            row.figure,
            row.paper,
            f"{row.mean:.2f}",
            f"{row.low:.2f} to {row.high:.2f}",
            {True: "reproduces", False: "DOES NOT REPRODUCE", None: ""}[row.reproduces],
        ]
        for row in result.rows
    ]
    verdicts = [row.reproduces for row in result.rows]
    return [
        f"It takes {ENOUGH_SEEDS} seeds, and {result.seeds} is too few to judge by."
        if None in verdicts
        else f"{verdicts.count(True)} of {len(rows)} results reproduce, over {result.seeds} seeds.",
        *_table(["Result", "Paper", "Our mean", "Our range", ""], *rows),
        "The paper reports one run, which reproduces if it is in our range: the 1st to 99th percentile.",
        *(f"Wrote {printable(path)}" for path in result.figures),
    ]


def forecast(result: "Forecast") -> list[str]:
    decimals, rows = _decimals(result.scenarios[-1].gap) + 1, []
    for name in result.break_even:
        for scenario in result.scenarios:
            prospect = scenario.policies[name]
            rows.append(
                [
                    name if scenario is result.scenarios[0] else "",
                    f"{scenario.spread:.1f}",
                    f"{scenario.gap:.{decimals}f}",
                    _mean(prospect.gain, decimals, "+"),
                    f"{prospect.ahead}/{result.seeds}",
                    f"{prospect.switch_rate:.2f}",
                    *_needs(prospect),
                ]
            )
    header = ["Policy", "Spread", "Gap", "Gain", "Ahead", "Switch rate", "Holdout", "Verdict", "Immediate"]
    left_out = f" Outside the range, and left out: {result.left_out:,}." if result.left_out else ""
    return [
        *result.verdicts,
        *_table(header, *rows),
        f"The log has {counted_noun(result.responses, 'response')} by "
        f"{counted_noun(result.individuals, 'individual')} "
        f"in {counted_noun(result.periods, 'period')}.{left_out}",
        f"The effects are planted, with one arm ahead by {result.advantage:g} SD on average. "
        "The log cannot say which spread is real.",
        "Spread     The SD over individuals of the difference between two arms, in SDs of the values.",
        "Gap        What that puts between someone's best and worst arm, per response, in the log's units.",
        "Gain       Over the best single arm, per response, with its standard error over seeds.",
        f"Holdout    The share at which `report` says that the policy helped in {result.power:.0%} of runs.",
        f"Verdict    How many individuals like these that takes with a holdout of {result.holdout:.0%}.",
        "Immediate  How many it takes to show the immediate effect, which leaves out any lasting one.",
    ]


def _needs(prospect: "Prospect") -> list[str]:
    holdout = "-" if prospect.individuals_needed is None else "too few"
    sizes = (prospect.individuals_needed, prospect.individuals_for_immediate_effect)
    return [
        holdout if prospect.holdout_needed is None else f"{prospect.holdout_needed:.0%}",
        *("-" if size is None else f"{float(f'{size:.2g}'):,.0f}" for size in sizes),
    ]
