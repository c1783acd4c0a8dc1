import json
import shlex
import tomllib
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated, Literal

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption
from stream_rita.core.errors import RitaError

Measure = Literal["level", "mean", "sum"]


def init(
    name: Annotated[str, typer.Argument(help="Names the experiment and its topics.")] = "hints",
    measure: Annotated[Measure | None, typer.Option(help="What an outcome's value is.")] = None,
    arms: Annotated[str, typer.Option(help="The arms' names, with commas between.")] = "A,B",
    kafka: Annotated[str, typer.Option(help="Kafka's bootstrap servers.")] = "localhost:9092",
    redis: Annotated[str, typer.Option(help="Redis's URL.")] = "redis://localhost:6379/0",
    print_acls: Annotated[
        bool, typer.Option("--print-acls", help="Write nothing, and list the Kafka rights that it needs.")
    ] = False,
    print_topics: Annotated[
        Literal["commands", "strimzi"] | None,
        typer.Option(help="Write nothing, and print the topics' definitions in this form."),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write a commented config."""
    from stream_rita.admin.acls import acl_commands
    from stream_rita.backends.kafka.topic_definitions import definitions
    from stream_rita.config import config_from, load_config

    arm_names = [arm.strip() for arm in arms.split(",")]
    checked = config_from(tomllib.loads(config_text(name, measure or "mean", arm_names, kafka, redis)))
    if print_acls or print_topics:
        described = load_config(config) if config.exists() else checked
        if print_topics:
            typer.echo(definitions(described, print_topics))
        if print_acls:
            typer.echo(acl_commands(described))
        return
    write_new(config, config_text(name, measure, arm_names, kafka, redis))
    step = "start" if measure else "choose a measure in it, and start"
    option = "" if config == DEFAULT_CONFIG else f" --config {shlex.quote(str(config))}"
    typer.echo(f"Wrote {config}. Next, {step} `stream-rita worker{option}`.")


def config_text(name: str, measure: str | None, arms: list[str], bootstrap: str, redis_url: str) -> str:
    values = {"name": name, "arms": arms, "bootstrap": bootstrap, "redis_url": redis_url}
    values["policy"] = "rita" if len(arms) <= 2 else "pooled"
    return Template(files(__package__).joinpath("template.toml").read_text()).substitute(
        {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()},
        measure=f'measure = "{measure}"'
        if measure
        else '# Choose one; there is no default.\n# measure = "mean"',
    )


def write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise RitaError(f"{path} already exists. Pass another --config, or remove it.") from None
    except OSError as error:
        raise RitaError(f"{path} cannot be written: {error.strerror}. Pass another --config.") from None
