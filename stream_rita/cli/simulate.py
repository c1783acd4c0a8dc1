"""The `simulate` command, which tries a policy without servers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli import files
from stream_rita.cli.common import (
    ExperimentOption,
    JsonOption,
    listed,
    print_json,
    progress_bars,
    refuse_idle_options,
    study_extra,
)
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.core.settings import Experiment
    from stream_rita.study.comparison import WorldComparison
    from stream_rita.study.forecast.scenarios import Forecast
    from stream_rita.study.logfile import OutcomeLog
    from stream_rita.study.paper.claims import Reproduction
    from stream_rita.study.worlds import World

_SETTINGS = ("measure", "goal", "bounds", "caliper", "holdout", "min_ranked")
_OPTIONS_OF = {
    "world": {
        "individuals",
        "periods",
        "noise",
        "against",
        "diagnose",
        "policy",
        "attributes",
        "config",
        "experiment",
        *_SETTINGS,
    },
    "paper": {"out"},
    "log": {*files.LOG_OPTIONS, "advantage", "explained", "config", "experiment", *_SETTINGS},
}
_USUAL_SEEDS = {"world": 10, "paper": 100, "log": 10}


def simulate(
    context: typer.Context,
    world: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="World 1 to 4, another built-in one, or a TOML file."),
    ] = None,
    paper: Annotated[bool, typer.Option("--paper", help="Set the paper's results beside ours.")] = False,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Forecast on a real log.")] = None,
    seeds: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, help="How many runs: 10, or 100 for the paper."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="The first run's seed.")] = 0,
    individuals: Annotated[int | None, typer.Option(help="World: how many.")] = None,
    periods: Annotated[int | None, typer.Option(help="World: how many.")] = None,
    noise: Annotated[float | None, typer.Option(help="World: the SD of its noise.")] = None,
    against: Annotated[
        str, typer.Option(metavar="NAMES", help="World: the other systems to run.")
    ] = "rct,longitudinal,moderator,bandit,oracle",
    diagnose: Annotated[bool, typer.Option("--diagnose", help="World: test attribute against arm.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Paper: draw Figures 2 to 5 here.")] = None,
    individual: files.IndividualOption = "individual",
    time: files.TimeOption = "time",
    value: files.ValueOption = "value",
    period: files.PeriodOption = "1d",
    time_format: files.TimeFormatOption = None,
    where: files.WhereOption = None,
    word: files.WordOption = None,
    skip_missing: files.SkipOption = False,
    dump: files.DumpOption = False,
    advantage: Annotated[float, typer.Option(help="Log: the first arm's average lead, in SDs.")] = 0.1,
    explained: Annotated[
        float, typer.Option(help="Log: the share of the effects' variance that an attribute explains.")
    ] = 0,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Take the settings from here.")] = None,
    experiment: ExperimentOption = None,
    policy: Annotated[str | None, typer.Option(help="Setting. A forecast tries every policy.")] = None,
    attributes: Annotated[
        str | None, typer.Option(metavar="NAMES", help="World: the setting `context`.")
    ] = None,
    measure: Annotated[str | None, typer.Option(help="Setting: level, mean or sum. A log needs it.")] = None,
    goal: Annotated[str | None, typer.Option(help="Setting: maximize or minimize.")] = None,
    bounds: Annotated[tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="Setting.")] = None,
    caliper: Annotated[float | None, typer.Option(help="Setting: a share of the ranking.")] = None,
    holdout: Annotated[float | None, typer.Option(help="Setting: a share of the individuals.")] = None,
    min_ranked: Annotated[int | None, typer.Option(help="Setting.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Try a policy without servers: in a simulated world, against the paper, or on your own log."""
    mode = _mode(context)
    if experiment is not None and config is None:
        raise typer.BadParameter("--experiment goes with --config")
    from stream_rita.cli import simulate_text
    from stream_rita.study.worlds.files import load_world

    runs = range(seed, seed + (seeds or _USUAL_SEEDS[mode]))
    flags = {name: context.params[name] for name in ("policy", *_SETTINGS)}
    result: WorldComparison | Forecast | Reproduction
    if world is not None:
        chosen = load_world(world, individuals=individuals, periods=periods, noise_sd=noise)
        if attributes is not None:
            flags["context"] = names = attributes.replace(",", " ").split()
            if not set(names) <= set(known := ["G", *chosen.attributes]):
                raise typer.BadParameter(f"--attributes takes some of {','.join(known)}")
        flags["arms"] = tuple(chosen.arms)
        simulated = _experiment(config, experiment, flags, {"measure": "mean"})
        result = _compare(chosen, simulated, runs, against, diagnose)
        lines = simulate_text.comparison(result)
    elif log is not None:
        from stream_rita.config import load_config

        if config is None and measure is None:
            raise RitaError(
                "A log needs --measure: level (a running score), mean (a score an exercise) or sum (an "
                "amount). Or give --config."
            )
        if not 0 <= advantage <= 10:
            raise typer.BadParameter("--advantage is a number of SDs from 0 to 10")
        if not 0 <= explained <= 1:
            raise typer.BadParameter("--explained is a share from 0 to 1")
        simulated = _experiment(config, experiment, flags, {"arms": ("A", "B")})
        settings = load_config(config).settings if config else None
        outcomes = files.log_from(context, log, settings, {simulated.metric})
        result = _forecast(outcomes, simulated, runs, advantage, explained)
        lines = simulate_text.forecast(result)
    else:
        result = _reproduce(runs, out)
        lines = simulate_text.reproduction(result)
    if as_json:
        print_json(result)
    else:
        typer.echo("\n".join(lines))


def _mode(context: typer.Context) -> str:
    """Refuses an option that would be ignored."""
    if len(modes := [mode for mode in _OPTIONS_OF if context.params[mode] not in (None, False)]) != 1:
        raise typer.BadParameter("give one of --world, --paper and --log")
    mode = modes.pop()
    idle = context.params.keys() - _OPTIONS_OF[mode] - {mode, "seeds", "seed", "as_json"}
    refuse_idle_options(context, sorted(idle), f"--{mode}")
    return mode


def _experiment(
    config: Path | None, name: str | None, flags: dict[str, Any], defaults: dict[str, Any]
) -> "Experiment":
    """The config's experiment, or without a config the defaults, and on top the flags that were given."""
    from pydantic import ValidationError

    from stream_rita.core.settings import Experiment
    from stream_rita.study.simulation import NAME

    settings = {"name": NAME, **defaults}
    if config is not None:
        # A simulation has one metric and is never off. A world also has its own names for the arms.
        unused = {"guardrails": (), "judge": None, "on_harm": "alert", "default": None}
        settings = dict(_experiment_in(config, name)) | unused
    if flags.get("policy") not in (None, settings.get("policy")):
        settings["context"] = None  # It belongs to the config's own policy.
    try:
        return Experiment(**settings | {key: flag for key, flag in flags.items() if flag is not None})
    except ValidationError as error:
        from stream_rita.config import not_valid

        raise not_valid("The experiment to simulate", Experiment, error) from None


def _experiment_in(config: Path, name: str | None) -> "Experiment":
    from stream_rita.config import load_config

    project = load_config(config).settings.project
    if not project.experiments:
        raise RitaError(f"{config} has no experiments. Add one with `stream-rita init NAME --add`.")
    if name is None:
        return project.only_experiment()
    if name not in project.experiments:
        known = listed(list(project.experiments))
        raise RitaError(f"{config} has no experiment {name[:100]!r}. Give --experiment one of {known}.")
    return project.experiments[name]


@contextmanager
def _progress(unit: str, total: int) -> Iterator[Callable[[], None]]:
    with progress_bars() as bars:
        task = bars.add_task(unit, total=total)
        yield lambda: bars.advance(task)


def _compare(
    world: "World", experiment: "Experiment", seeds: range, against: str, diagnose: bool
) -> "WorldComparison":
    from stream_rita.study.baselines import BASELINES
    from stream_rita.study.comparison import compare

    names = against.replace(",", " ").split()
    if not set(names) <= set(BASELINES):
        raise typer.BadParameter(f"--against takes some of {','.join(BASELINES)}")
    others = {name: BASELINES[name] for name in names}
    with study_extra("--diagnose"), _progress("Periods", len(seeds) * world.periods) as advance:
        return compare(world, experiment, seeds, others, advance, diagnose)


def _forecast(
    log: "OutcomeLog", experiment: "Experiment", seeds: range, advantage: float, explained: float
) -> "Forecast":
    with study_extra("--log"):
        from stream_rita.study.forecast.scenarios import SPREADS, forecast
    from stream_rita.study.forecast.recording import Recording

    recording = Recording(log, experiment)
    runs = len(SPREADS) * (len(seeds) + 1)  # Each spread has one more run, which sizes the experiments.
    with _progress("Periods", runs * len(recording.period_numbers)) as advance:
        return forecast(recording, advantage, seeds, SPREADS, advance, explained)


def _reproduce(seeds: range, out: Path | None) -> "Reproduction":
    from stream_rita.study.paper.claims import Reproduction, reproduce

    figures = []
    if out is not None:  # First, so that a missing extra or a bad directory costs no wait.
        with study_extra("--out"):
            from stream_rita.study.paper.figures import draw_figures
        try:
            out.mkdir(parents=True, exist_ok=True)
            figures = draw_figures(seeds[0], out)
        except OSError as error:
            raise RitaError(f"Cannot write to {out}: {error.strerror}. Give --out a directory.") from None
    with _progress("Seeds", len(seeds)) as advance:
        return Reproduction(len(seeds), reproduce(seeds, advance), list(map(str, figures)))
