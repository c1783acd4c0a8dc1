"""Finds the world that `--world` names."""

from typing import Any

from pydantic import ValidationError

from stream_rita.study.worlds import BEHAVING_WORLDS, PAPER_WORLDS, World


def load_world(name: str, **changes: Any) -> World:
    """A built-in world, or a TOML file of the fields of `World`. A change of None is ignored."""
    built_in = {str(number): world for number, world in PAPER_WORLDS.items()} | BEHAVING_WORLDS
    changes = {key: value for key, value in changes.items() if value is not None}
    if name in built_in and not changes:
        return built_in[name]
    from stream_rita.config import not_valid, read_toml  # Slow to import, as it brings in Redis.

    choices = f"Give --world 1, 2, 3 or 4, or a TOML file, or one of {', '.join(BEHAVING_WORLDS)}."
    fields = dict(built_in[name]) if name in built_in else read_toml(name, choices)
    try:
        return World.model_validate(fields | changes)
    except ValidationError as error:
        raise not_valid(f"World {name}", World, error) from None
