"""Says in words why an individual is on their arm, or outside an experiment."""

from stream_rita.core.state.profile import Profile

OUTSIDE_CAUSES = {
    "unexposed": "not exposed",
    "ineligible": "not eligible",
    "traffic": "beyond its traffic",
    "overridden": "only overridden",
}
NOT_ENROLLED = {
    "forgotten": "they were forgotten. Their outcomes are dropped until an `enroll` event brings them back.",
    "enrolled": (
        "the project knows them, but they have not been exposed, are not eligible, or are beyond the traffic."
    ),
    "unknown": "they have sent nothing, or came in the last few seconds. Check the id's spelling.",
}
REASONS = {
    "enrolled": "It is their first arm, drawn with probability {probability:g}.",
    "policy": "The policy drew it with probability {probability:g}, after {result}.",
    "caliper": "It was drawn with probability {probability:g}, after {result}. No other arm was clearly "
    "better for them, so the caliper made a switch as rare as the bounds allow.",
    "unranked": "Their last period had too few responses to rank, so they keep their arm.",
    "holdout": "They are in the holdout, and keep the arm of their one draw.",
    "paused": "The experiment was paused when their last period closed, so they keep their arm.",
    "discarded": "Their last period was discarded, so they keep their arm.",
    "override": "An operator put them on it. `stream-rita override ID --clear --experiment {experiment}` "
    "hands them back.",
    "released": "Their override was cleared. They keep its arm until they are next ranked.",
    "redrawn": "Their arm was removed, so another was drawn, with equal probabilities.",
    "ended": "The experiment has ended, and this is their final arm.",
}


def why_of(profile: Profile) -> str:
    result = ""
    if profile.rank is not None:
        arm = profile.previous_arm
        result = f"a response of {profile.response:g} on {arm} ranked {profile.rank:.3g} (1 is best)"
    why = REASONS[profile.reason].format(
        probability=profile.probability, result=result, experiment=profile.experiment
    )
    if not profile.entered:
        why += " They have not entered the experiment, and are in none of its figures."
    if profile.off:
        why += " The experiment is switched off, so for now they get its default arm."
    return why


def estimates_of(profile: Profile) -> dict[str, str]:
    """For each arm, says how much of their estimate comes from attributes, and how much from responses."""
    return {
        arm: f"{each.from_attributes:+.2g} from their attributes and {each.from_responses:+.2g} from their "
        f"own responses, which have {each.own_weight:.0%} of the weight"
        for arm, each in profile.estimates.items()
    }
