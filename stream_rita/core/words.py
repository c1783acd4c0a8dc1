"""Wording that messages share."""


def counted_noun(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 period" and "1,200 periods"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
