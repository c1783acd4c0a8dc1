"""Finds the world that `--world` names."""

from typing import Any

from pydantic import ValidationError

from stream_rita.study.worlds import PAPER_WORLDS, World


def load_world(name: str, **changes: Any) -> World:
    """One of the paper's by its number, or a TOML file of `World`'s fields. A change of None is no change."""
    paper = {str(number): world for number, world in PAPER_WORLDS.items()}
    changes = {key: value for key, value in changes.items() if value is not None}
    if name in paper and not changes:
        return paper[name]
    from stream_rita.config import not_valid, read_toml  # Slow to import, as it brings in Redis.

    choices = "Give --world 1, 2, 3 or 4, or a TOML file."
    fields = dict(paper[name]) if name in paper else read_toml(name, "--world", choices)
    try:
        return World.model_validate(fields | changes)
    except ValidationError as error:
        raise not_valid(f"World {name}", World, error) from None
