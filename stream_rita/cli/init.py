"""The `init` command, which writes a config or adds an experiment to one."""

import json
import re
import shlex
import shutil
import tempfile
import tomllib
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from stream_rita.cli.common import DEFAULT_CONFIG, ConfigOption, listed, refuse_idle_options
from stream_rita.cli.long_form import in_long_form
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.config import Config

Measure = Literal["level", "mean", "sum"]


def init(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The experiment's name.")] = "hints",
    measure: Annotated[Measure | None, typer.Option(help="What an outcome's value is.")] = None,
    arms: Annotated[str, typer.Option(help="The arms' names, with commas between.")] = "A,B",
    policy: Annotated[
        str | None, typer.Option(help='By default "rita" for two arms, and "pooled" for more.')
    ] = None,
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="Write the long form, for a project of this name.")
    ] = None,
    add: Annotated[bool, typer.Option("--add", help="Add the experiment to the existing file.")] = False,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Long form: its metric. A new one needs --measure.")
    ] = None,
    traffic: Annotated[float, typer.Option(min=0, max=1, help="Long form: the share who may enter.")] = 1.0,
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
    """Write a commented config, or add an experiment to one."""
    from stream_rita.admin.acls import acl_commands
    from stream_rita.backends.kafka.topic_definitions import definitions
    from stream_rita.config import NAME_RULE, config_from, load_config
    from stream_rita.core.settings import NAME_PATTERN, VALUE

    for given in (name, metric, project):
        if given is not None and not re.fullmatch(NAME_PATTERN, given):
            raise RitaError(f"{given[:100]!r} cannot be a name. Use {NAME_RULE}.")
    arm_names = [arm.strip() for arm in arms.split(",")]
    values = {"name": name, "arms": arm_names, "policy": policy, "traffic": traffic}
    option = "" if config == DEFAULT_CONFIG else f" --config {shlex.quote(str(config))}"
    if add:
        refuse_idle_options(context, ("project", "kafka", "redis", "print_acls", "print_topics"), "--add")
        notes = _add_experiment(config, name, metric, measure, values)
        typer.echo(f"Added {name} to {config}. {notes}Next, run `stream-rita apply{option}`.")
        return
    if project is None:
        refuse_idle_options(
            context, ("metric", "traffic"), "the short form, which is written without --project"
        )
    values |= {"project": project, "metric": metric or VALUE, "bootstrap": kafka, "redis_url": redis}
    form = "short" if project is None else "long"
    checked = config_from(tomllib.loads(_filled(form, measure=measure or "mean", **values)))
    if print_acls or print_topics:
        described = load_config(config) if config.exists() else checked
        if print_topics:
            typer.echo(definitions(described, print_topics))
        if print_acls:
            typer.echo(acl_commands(described))
        return
    write_new(config, _filled(form, measure=measure, **values))
    step = "start" if measure else "choose a measure in it, and start"
    typer.echo(f"Wrote {config}. Next, {step} `stream-rita worker{option}`.")


def _filled(template_name: str, **values: Any) -> str:
    """A file of `templates`. Each $name in it is one of the values, or another template."""
    values["policy"] = values.get("policy") or ("rita" if len(values["arms"]) <= 2 else "pooled")
    known = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    known |= {"bare_name": values["name"], "bare_metric": values.get("metric", "")}
    unchosen = '# Choose one; there is no default.\n# measure = "mean"'
    known["measure_line"] = f"measure = {known['measure']}" if values["measure"] else unchosen
    known["context_line"] = "context = []" if values["policy"] == "pooled" else "# context = []"
    template = Template(files(__package__).joinpath("templates", f"{template_name}.toml").read_text())
    parts = {key: _filled(key, **values).rstrip() for key in template.get_identifiers() if key not in known}
    return template.substitute(known | parts)


def _add_experiment(
    path: Path, name: str, metric: str | None, measure: str | None, values: dict[str, Any]
) -> str:
    """Returns what the user should know or still has to do, as sentences."""
    from stream_rita.config import config_from, load_config

    before = load_config(path)
    if name in before.settings.project.experiments:
        raise RitaError(f"{path} already has an experiment called {name}. Choose another name.")
    metric = _metric_for(before, metric, measure)
    is_new = metric not in before.settings.project.metrics
    original = path.read_bytes().decode("utf-8-sig")
    text, notes = original.replace("\r\n", "\n"), []
    if before.experiment:
        text = in_long_form(text, before.name)
        notes.append("It is now in the long form, with the same settings as before.")
    for template in ("metric_table", "experiment_table") if is_new else ("experiment_table",):
        text = f"{text.rstrip()}\n\n{_filled(template, **values, metric=metric, measure=measure)}"
    try:
        after = config_from(tomllib.loads(text), f"With {name}, {path}")
    except tomllib.TOMLDecodeError:
        raise RitaError(f"{path} has inline tables, which cannot be added to. Add {name} by hand.") from None
    _replace(path, text.replace("\n", "\r\n") if "\r\n" in original else text)
    if after.source and is_new:
        notes.append(f"For the relay, give `value` under [metrics.{metric}].")
    if after.source and not after.source.fields.arms:
        notes.append("For the relay to see exposures, give `arms` in source.fields.")
    return "".join(f"{note} " for note in notes)


def _metric_for(config: "Config", name: str | None, measure: str | None) -> str:
    metrics = config.settings.project.metrics
    if name is None and len(metrics) != 1:
        raise RitaError(f"Say what it learns from with --metric: {listed([*metrics, 'a new one'])}.")
    name = name or next(iter(metrics))
    if name not in metrics and measure is None:
        raise RitaError(
            f"{name} is not among the metrics ({listed(list(metrics))}). To add it, pass --measure."
        )
    if name in metrics and measure not in (None, metrics[name].measure):
        raise RitaError(
            f"The metric {name} has the measure {metrics[name].measure}. Name a new one with --metric."
        )
    return name


def _replace(path: Path, text: str) -> None:
    """All or nothing, and with the same permissions, as the file may hold passwords."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(shutil.copy(target, folder))
            draft.write_bytes(text.encode())
            draft.replace(target)
    except OSError as error:
        raise RitaError(f"{path} cannot be written: {error.strerror}. It was left as it was.") from None


def write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise RitaError(f"{path} already exists. Pass --add to add to it, or another --config.") from None
    except OSError as error:
        raise RitaError(f"{path} cannot be written: {error.strerror}. Pass another --config.") from None
