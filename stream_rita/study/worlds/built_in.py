"""The worlds that `--world` knows by name."""

from stream_rita.study.worlds.world import Effect, World

_FAVOURS_GROUP_1 = Effect(mean=0.7, sd=0.35, by_group=(1, 1 + 1 / 3.5))
PAPER_WORLDS = {
    1: World(arms={"A": Effect(mean=0.8), "B": Effect(mean=0.6)}),
    2: World(arms={"A": Effect(mean=0.8, sd=0.4), "B": Effect(mean=0.6, sd=0.3)}),
    # The paper's caption gives B as N(0.6, 0.3), but only N(0.5, 0.25) yields the means in its text.
    3: World(arms={"A": _FAVOURS_GROUP_1, "B": Effect(mean=0.5, sd=0.25, by_group=(1 + 1 / 2.5, 1))}),
    4: World(arms={"A": _FAVOURS_GROUP_1, "B": Effect(mean=0.7, sd=0.35, by_group=(1 + 1 / 3.5, 1))}),
}
