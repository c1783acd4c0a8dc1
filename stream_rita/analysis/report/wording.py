"""The report's opening lines: the findings in plain sentences, for a reader who is no statistician."""

import math
from dataclasses import dataclass

from stream_rita.analysis.report.findings import Arms, Findings
from stream_rita.analysis.report.holdout import Holdout, Immediate, Versus
from stream_rita.core.estimates.guardrails import State, describe_harm
from stream_rita.core.estimates.intervals import FEWEST, Interval
from stream_rita.core.estimates.verdict import Result
from stream_rita.core.settings import Experiment
from stream_rita.core.words import counted_noun

_OUT_OF_REACH = 30  # Past this multiple of today's individuals, the number needed is mostly noise.


@dataclass(frozen=True)
class Verdict:
    helped: bool | None  # True: it beat every holdout arm. False: one beat it. None: it cannot be said.
    sentence: str
    caveats: list[str]
    arms: str  # Which arm is ahead.
    outlook: str | None = None  # What it would take to get a verdict.
    participation: str | None = None
    immediate: str | None = None
    guardrails: str | None = None
    harmed: bool = False  # Whether a guardrail shows harm.


def number(value: float, sign: str = "-") -> str:
    """Three significant digits, and all of a whole part that is short enough to read."""
    if value == 0 or not 1e-5 <= abs(value) < 1e12:
        return f"{value:{sign}z.3g}"
    return f"{value:{sign},.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def span(interval: Interval) -> str:
    return f"{number(interval.low, '+')} to {number(interval.high, '+')}"


def verdict_of(findings: Findings) -> Verdict:
    holdout, settings, arms = findings.holdout, findings.settings, findings.arms
    caveats = []
    if not arms.balanced:
        caveats.append(
            "Do not trust the average effect of the arms: their weights do not add up alike. Either the "
            "probabilities are not those of the arm received, or the arm affects whether there is a response."
        )
    if holdout is None or settings is None:
        sentence = _unsaid("this file has no holdout group to compare it with")
        return Verdict(None, sentence, caveats, _within_a_period(arms, 1))
    if arms.contrasts and len(settings.arms) > 2 and settings.bounds[0] == 0:
        caveats.append(
            "The lower bound is 0, so some draws could not give every arm. The average effect of the arms "
            "and the immediate effect may be biased."
        )
    ended = findings.ended_in is not None
    return Verdict(
        helped=holdout.helped,
        sentence=_sentence(holdout, settings, ended),
        caveats=[*_volume(holdout, settings), *_contradictions(findings.immediate, holdout), *caveats],
        arms=_arms(holdout, arms, settings),
        outlook=_outlook(holdout, ended),
        participation=_participation(holdout),
        immediate=_immediate(findings.immediate, settings),
        guardrails=_guardrails(holdout),
        harmed=any(each.state == State.harm for each in holdout.guardrails),
    )


def _unsaid(because: str) -> str:
    return f"Whether the policy helped cannot be said yet, because {because}."


def _sentence(holdout: Holdout, settings: Experiment, ended: bool) -> str:
    if not holdout.versus:
        return _unsaid("the experiment has no holdout; a new one with `holdout = 0.1` would show it")
    if holdout.period == 0:
        return _unsaid("no period has closed")
    if ended and holdout.period == 1:
        return _unsaid("the experiment ended before any period closed")
    if holdout.helped:
        return f"The policy helped: {_differences(holdout.versus, holdout)}."
    if losses := [versus for versus in holdout.versus if versus.result == Result.worse]:
        return f"The policy did worse than a single arm: {_differences(losses, holdout)}."
    return _unsaid(_obstacle(holdout, settings))


def _guardrails(holdout: Holdout) -> str | None:
    if harms := [describe_harm(each) for each in holdout.guardrails if each.state == State.harm]:
        return f"There is harm: {'; '.join(harms)}."
    clear, unknown = (
        _listed([each.name for each in holdout.guardrails if each.state == state])
        for state in (State.no_harm, State.too_few)
    )
    sentences = [
        clear and f"No harm is shown in {clear}.",
        unknown and f"There is too little to check {unknown}.",
    ]
    return " ".join(filter(None, sentences)) or None


def _obstacle(holdout: Holdout, settings: Experiment) -> str:
    """Why there is no verdict. Of several reasons, the one that is hardest to overcome."""
    name = holdout.judged_on

    def arms(result: Result) -> str:
        return _listed([versus.arm for versus in holdout.versus if versus.result == result])

    if arms(Result.too_few) and settings.judge:
        return f"each group needs {FEWEST} individuals with a value of {settings.judge}"
    if arms(Result.too_few):
        smallest = min(holdout.groups, key=lambda group: group.took_part)
        group = "policy group" if smallest.holdout_arm is None else f"holdout on {smallest.holdout_arm}"
        return (
            f"each group needs {FEWEST} individuals, and the {group} has {smallest.took_part} who took part"
        )
    if arms(Result.no_variation):
        return "everyone in one of the groups has the same result, which leaves its spread unknown"
    if fewer := _listed([versus.arm for versus in holdout.versus if _lost_people(versus)]):
        return (
            f"people took part less under it than on {fewer}, and losing people can by itself improve the "
            f"{name}"
        )
    if behind := arms(Result.took_part_more):
        return f"its {name} is worse than on {behind}, but it kept more people, which could explain that"
    if level := arms(Result.unclear):
        although = f", although it beats everyone on {beaten}" if (beaten := arms(Result.better)) else ""
        return f"its difference from everyone on {level} is within the margin of error{although}"
    ahead = arms(Result.may_have_left)
    return f"its {name} is better than on {ahead}, but people taking part less could still explain that"


def _lost_people(versus: Versus) -> bool:
    """In the policy's metric, or in a judge's."""
    return versus.took_part_less or versus.result == Result.took_part_less


def _differences(against: list[Versus], holdout: Holdout) -> str:
    """For comparisons that all point one way. Of many, only the policy's least favourable is given."""
    gaps = {versus.arm: versus.lift for versus in against if versus.lift}
    others = ""
    if len(gaps) > 2:
        others = f", and it also differs clearly from {len(gaps) - 1} other arms"
        gaps = dict([min(gaps.items(), key=lambda item: item[1].estimate * holdout.sign)])
    parts = [_gap(gap, f"with everyone on {arm}") for arm, gap in gaps.items()]
    return f"by period {holdout.period:,}, the {holdout.judged_on} is {_listed(parts)}{others}"


def _gap(gap: Interval, other: str) -> str:
    """Such as "0.2 lower than on A (95% interval 0.1 to 0.3)"."""
    same, opposite = ("higher", "lower") if gap.estimate >= 0 else ("lower", "higher")
    near, far = (gap.low, gap.high) if gap.estimate >= 0 else (-gap.high, -gap.low)
    reach = f"{number(near)} to {number(far)}"
    if near < 0:
        reach = f"{number(-near)} {opposite} to {number(far)} {same}"
    return f"{number(abs(gap.estimate))} {same} than {other} (95% interval {reach})"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _outlook(holdout: Holdout, ended: bool) -> str | None:
    outlook = holdout.outlook
    if outlook is None:
        if holdout.helped is None and any(map(_lost_people, holdout.versus)):
            return "More individuals will not change this. Find out why people take part less."
        return None
    enrolled = sum(group.individuals for group in holdout.groups)
    if outlook.helped is not None and outlook.more_individuals > _OUT_OF_REACH * enrolled:
        return (
            "The estimates are too uncertain to say what a verdict would take. About "
            f"{_roughly(3 * enrolled):,} more individuals would halve the margin of error."
        )
    more = counted_noun(_roughly(outlook.more_individuals), "more individual")
    takes = f"would {'have taken' if ended else 'take'} about {more}"
    if outlook.helped is None:
        text = f"A first comparison {takes}."
    else:
        verdict = "helped" if outlook.helped else "did worse"
        text = (
            f"There may be no real difference. If it is as large as it looks, showing that the policy "
            f"{verdict} {takes}."
        )
    if ended:
        return text
    if outlook.more_periods is None:
        return f"{text} Nobody has joined lately, so waiting helps only if the difference grows."
    periods = counted_noun(_roughly(outlook.more_periods), "more period")
    if outlook.joining:
        return f"{text} At the recent rate of joining, that is about {periods}."
    return f"{text} With the present individuals alone, it would take about {periods}."


def _roughly(count: int) -> int:
    """Rounded up to two significant digits."""
    step: int = 10 ** max(len(str(count)) - 2, 0)
    return -(-count // step) * step


def _participation(holdout: Holdout) -> str | None:
    changes = {versus.arm: versus.participation for versus in holdout.versus if versus.participation}
    if not changes:
        return None
    arm, change = min(changes.items(), key=lambda item: item[1].estimate)
    if not any(each.low or each.high for each in changes.values()):
        return "People took part in as many periods under the policy as on any one arm."
    margin = f"95% interval {change.low:+z.1%} to {change.high:+z.1%}"
    text = (
        f"People took part in {abs(change.estimate):.1%} {'more' if change.estimate > 0 else 'fewer'} "
        f"periods under the policy than on {arm}, the arm with the most ({margin})."
    )
    if not change.side():
        return f"{text} That is within the margin of error."
    if change.estimate < 0 and holdout.groups[0].uncredited_share:
        return f"{text} Periods in which all outcomes were uncredited are not counted."
    return text


def _volume(holdout: Holdout, settings: Experiment) -> list[str]:
    """Clear differences in how many stayed, and in how much they did."""
    caveats = [
        f"Retention is {'higher' if side > 0 else 'lower'} under the policy than on {versus.arm}, by "
        f"{abs(versus.retention.estimate) * 100:.1f} percentage points."
        for versus in holdout.versus
        if versus.retention and (side := versus.retention.side())
    ]
    gaps = [
        f"{number(abs(versus.outcomes.estimate))} {'more' if side > 0 else 'fewer'} than on {versus.arm}"
        for versus in holdout.versus
        if versus.outcomes and (side := versus.outcomes.side())
    ]
    if gaps and settings.measure == "mean" and not settings.judge:
        caveats.append(
            "The verdict is on how well people did, not on how much. Under the policy, the outcomes per "
            f"individual are {_listed(gaps)}."
        )
    return caveats


def _immediate(effects: list[Immediate], settings: Experiment) -> str | None:
    known = {each.arm: each.effect for each in effects if each.effect}
    if len(known) < len(effects):
        return None
    arm, effect = min(known.items(), key=lambda item: item[1].estimate * settings.sign)
    gap = _gap(effect, f"on {arm}, its strongest rival")
    return (
        f"Within a single period, a response under the policy is {gap}. This leaves out what an arm does to "
        "later periods, so it does not set the verdict."
    )


def _contradictions(effects: list[Immediate], holdout: Holdout) -> list[str]:
    caveats = []
    for each, versus in zip(effects, holdout.versus, strict=False):
        if each.contradicted and each.effect and versus.score:
            cause = "An arm or a switch seems to affect later periods, which only the holdout shows."
            if versus.participation and versus.participation.side():
                cause = "Participation differs too, so the gap may come from who stayed."
            caveats.append(
                f"The holdout contradicts the immediate effect against {each.arm}: the policy's responses "
                f"differ by {number(versus.score.estimate, '+')} in the long run, and by "
                f"{number(each.effect.estimate, '+')} within a period. {cause}"
            )
    return caveats


def _arms(holdout: Holdout, arms: Arms, settings: Experiment) -> str:
    """The holdout comes first, because only it shows what an arm does in the long run."""
    within = _within_a_period(arms, settings.sign)
    gaps = [(pair, pair.lift) for pair in holdout.between if pair.lift]
    if not gaps or len(gaps) < len(holdout.between):
        return within + (" That leaves out what an arm does to later periods." if arms.contrasts else "")
    behind = {pair.arm for pair, _ in gaps}
    # An added arm is compared among other people than the rest are, so each arm may be behind another.
    if (leader := next((arm for arm in settings.arms if arm not in behind), None)) is None:
        return f"Among those kept on one arm, no arm is ahead of all the others. {within}"
    pair, gap = min(
        (each for each in gaps if each[0].holdout_arm == leader), key=lambda each: abs(each[1].estimate)
    )
    position = {
        Result.better: "is ahead",
        Result.unclear: "leads, but within the margin of error",
        Result.may_have_left: "leads, but perhaps only because people took part less",
        Result.took_part_less: "leads, but people took part less on it",
    }[pair.result]
    other = f"on {pair.arm}{', the next best' if len(settings.arms) > 2 else ''}"
    lasting = (
        f"Among those kept on one arm, {leader} {position}: its {holdout.judged_on} is {_gap(gap, other)}."
    )
    if not arms.contrasts:
        return lasting
    if _ranked(arms, settings.sign)[0] != leader:
        within += " That leaves out what an arm does to later periods, which only the holdout shows."
    return f"{lasting} {within}"


def _ranked(arms: Arms, sign: int) -> list[str]:
    return sorted(arms.means, key=lambda arm: -sign * arms.means[arm])


def _within_a_period(arms: Arms, sign: int) -> str:
    if arms.contrasts:
        ranked = _ranked(arms, sign)
        arm = next(arm for arm in ranked if arm != arms.reference)
        gap = _gap(arms.contrasts[arm].normalised_difference, f"on {arms.reference}")
        if len(ranked) == 2:
            return f"Within a single period, the response on {arm} is {gap}."
        which = "It" if arm == ranked[0] else f"Next comes {arm}, where it"
        return (
            f"Within a single period, the response is {'highest' if sign > 0 else 'lowest'} on {ranked[0]}. "
            f"{which} is {gap}."
        )
    arm, count = min(arms.individuals.items(), key=lambda item: item[1])
    if len(arms.individuals) < 2:
        because = "there is only one"
    elif count < FEWEST:
        because = f"each needs {FEWEST} individuals who responded after a random draw, and {arm} has {count}"
    else:
        because = "the responses do not vary"
    return f"How the arms differ on average cannot be said yet, because {because}."
