"""The findings in plain sentences."""

import math
from dataclasses import dataclass

from stream_rita.analysis.report.findings import Arms, Findings, Holdout, Versus
from stream_rita.core.estimates.estimates import FEWEST, Interval
from stream_rita.core.settings import Experiment


@dataclass(frozen=True)
class Verdict:
    helped: bool | None  # True: it beat every holdout arm. False: one beat it. None: it cannot be said.
    sentence: str
    caveats: list[str]
    arms: str  # On the average effect of the arms.


def number(value: float, sign: str = "-") -> str:
    """Three significant digits, and all of a whole part that is short enough to read."""
    if value == 0 or not 1e-5 <= abs(value) < 1e12:
        return f"{value:{sign}.3g}"
    return f"{value:{sign},.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def span(interval: Interval, sign: str = "+") -> str:
    return f"{number(interval.low, sign)} to {number(interval.high, sign)}"


def verdict_of(findings: Findings) -> Verdict:
    holdout, settings = findings.holdout, findings.settings
    helped, caveats = None, []
    if holdout is None or settings is None:
        sentence = _unsaid("this file has no holdout group to compare it with")
    else:
        helped, sentence = _judge(holdout, settings, findings.ended_in is not None)
        caveats = [
            f"Retention is {'higher' if side > 0 else 'lower'} under the policy than on {versus.arm}, by "
            f"{abs(versus.retention.estimate) * 100:.1f} percentage points."
            for versus in holdout.versus
            if versus.retention and (side := versus.retention.side())
        ]
        if settings.measure == "mean":  # The policy ranks means, but a total also grows with their number.
            caveats += [
                f"Individuals gave {'more' if side > 0 else 'fewer'} outcomes under the policy than on "
                f"{versus.arm}, by {number(abs(versus.outcomes.estimate))} each, so the totals compare how "
                "much they did as well as how well."
                for versus in holdout.versus
                if versus.outcomes and (side := versus.outcomes.side())
            ]
        if findings.arms.contrasts and len(settings.arms) > 2 and settings.bounds[0] == 0:
            caveats.append(
                "The lower bound is 0, so some draws gave an arm no chance, and the average effect of the "
                "arms may be biased."
            )
    if not findings.arms.balanced:
        caveats.append(
            "Do not trust the average effect of the arms: their weights do not add up alike. Either the "
            "probabilities are not those of the arm received, or the arm affects whether there is a response."
        )
    return Verdict(helped, sentence, caveats, _arms(findings.arms))


def _unsaid(because: str) -> str:
    return f"Whether the policy helped cannot be said yet, because {because}."


def _judge(holdout: Holdout, settings: Experiment, ended: bool) -> tuple[bool | None, str]:
    if not holdout.versus:
        return None, _unsaid("the experiment has no holdout; a new one with `holdout = 0.1` would show it")
    if holdout.period == 0:
        return None, _unsaid("no period has closed")
    if ended and holdout.period == 1:
        return None, _unsaid("the experiment ended before any period closed")

    sides = {versus.arm: versus.total.side(settings.sign) for versus in holdout.versus if versus.total}
    for versus in holdout.versus:
        if _rewards_leaving(holdout, settings, versus, sides.get(versus.arm, 0)):
            return None, _unsaid(
                f"the policy group and those held out on {versus.arm} differ in how much they took part, and "
                "here taking part less is enough to improve a total"
            )
    if losses := [versus for versus in holdout.versus if sides.get(versus.arm) == -1]:
        return False, f"The policy did worse than a single arm: {_differences(losses, holdout, settings)}."
    if all(sides.get(versus.arm) == 1 for versus in holdout.versus):
        return True, f"The policy helped: {_differences(holdout.versus, holdout, settings)}."

    smallest = min(holdout.groups, key=lambda group: group.individuals)
    if smallest.individuals < FEWEST:
        name = "policy group" if smallest.holdout_arm is None else f"holdout on {smallest.holdout_arm}"
        return None, _unsaid(
            f"each group needs {FEWEST} individuals, and the {name} has {smallest.individuals}"
        )
    if len(sides) < len(holdout.versus):
        return None, _unsaid(
            "everyone in one of the groups has the same total, which leaves its spread unknown"
        )
    level, beaten = ([arm for arm, side in sides.items() if side == wanted] for wanted in (0, 1))
    although = f", although it beats everyone on {_listed(beaten)}" if beaten else ""
    return None, _unsaid(
        f"its difference from everyone on {_listed(level)} is within the margin of error{although}"
    )


def _rewards_leaving(holdout: Holdout, settings: Experiment, versus: Versus, side: int) -> bool:
    """Where outcomes count against a total, as errors do, the group that looks better may only have left."""
    compared = (group for group in holdout.groups if group.holdout_arm in (None, versus.arm))
    if not side or all((group.total or 0) * settings.sign > 0 for group in compared):
        return False
    # Under `sum`, outcomes may be the very events to avoid, and under `level` their number adds nothing.
    taking_part = [versus.retention, versus.outcomes if settings.measure == "mean" else None]
    return any(interval and interval.side() == -side for interval in taking_part)


def _differences(against: list[Versus], holdout: Holdout, settings: Experiment) -> str:
    """For comparisons that all point one way. Of many, only the policy's least favourable is given."""
    totals = {versus.arm: versus.total for versus in against if versus.total}
    others = ""
    if len(totals) > 2:
        others = f", and it also differs clearly from {len(totals) - 1} other arms"
        totals = dict([min(totals.items(), key=lambda item: item[1].estimate * settings.sign)])
    parts = [
        f"{number(abs(total.estimate))} {'higher' if total.estimate > 0 else 'lower'} than with everyone on "
        f"{arm} (95% interval {number(min(abs(total.low), abs(total.high)))} to "
        f"{number(max(abs(total.low), abs(total.high)))})"
        for arm, total in totals.items()
    ]
    return f"by period {holdout.period:,}, the mean total per individual is {_listed(parts)}{others}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _arms(arms: Arms) -> str:
    if arms.contrasts:
        arm, contrast = max(arms.contrasts.items(), key=lambda item: abs(item[1].difference.estimate))
        which = f", the furthest of {len(arms.contrasts)} other arms," if len(arms.contrasts) > 1 else ""
        return (
            f"Compared with {arms.reference}, a period's response on {arm}{which} differs on average by "
            f"{number(contrast.difference.estimate, '+')} (95% interval {span(contrast.difference)})."
        )
    arm, count = min(arms.individuals.items(), key=lambda item: item[1])
    if len(arms.individuals) < 2:
        because = "there is only one"
    elif count < FEWEST:
        because = f"each needs {FEWEST} individuals who responded after a random draw, and {arm} has {count}"
    else:
        because = "the responses do not vary"
    return f"How the arms differ on average cannot be said yet, because {because}."
