"""Compares the policies with each other and with other bandits, and times a close. Prints Markdown.

Needs the `bench` extra. Every system meets the same individuals and noise, and all but the RCT keep each arm
at the lower bound or above.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from mabwiser.mab import MAB, LearningPolicy
from vowpalwabbit import Workspace

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import Rct, System
from stream_rita.study.comparison import Mean
from stream_rita.study.logfile import read_log
from stream_rita.study.simulation import CorePolicy, MakeSystem, Simulator, Track, experiment_for, run
from stream_rita.study.worlds import PAPER_WORLDS, Attendance, Effect, Period, Realisation, World

FIRST_SEED = 1000  # Settings, ours and the peers', were chosen on seeds 0 and 1 of `TUNED`.
FLOOR_SWITCH_RATE = 0.095  # 2 * 0.05 * 0.95

ONE, TWO, THREE, FOUR = (world.but(individuals=2000) for world in PAPER_WORLDS.values())
NOISY = TWO.but(noise_sd=0.5)
TUNED = {
    "1": ONE,
    "2": TWO,
    "4": FOUR,
    "1, noise SD 0.5": ONE.but(noise_sd=0.5),
    "2, noise SD 1": TWO.but(noise_sd=1),
    "2, noise SD 0.5, 30% present": NOISY.but(presence=0.3),
    "2, ten answers, abilities differ": TWO.but(answers=10, ability_sd=1),
    "4, effects swap at period 30": FOUR.but(swap_at=30),
}
UNTUNED = {
    "3": THREE,
    "Heavy tails": NOISY.but(effect_df=3, noise_df=3),
    "2% wild outliers": NOISY.but(outliers=0.02),
    "Shared trend and shocks": NOISY.but(trend=0.1, shock_sd=1),
    "80% join late": NOISY.but(late_joiners=0.8),
    "30% present, entering at the first visit": NOISY.attending(
        Attendance.from_matrix(np.random.default_rng(0).random((NOISY.periods, NOISY.individuals)) < 0.3)
    ),
    "200 individuals": NOISY.but(individuals=200),
    "Effects drift 5% a period": NOISY.but(drift=0.05),
    "B overtakes A": NOISY.but(arms={"A": TWO.arms["A"], "B": Effect(mean=0.4, sd=0.3, slope=0.015)}),
    "One right-or-wrong answer": TWO.but(answers=1, ability_sd=1),
    "Four arms": NOISY.but(arms={arm: Effect(mean=0.8 - 0.1 * n, sd=0.35) for n, arm in enumerate("ABCD")}),
    "Eight arms": NOISY.but(
        arms={arm: Effect(mean=0.8 - 0.05 * n, sd=0.35) for n, arm in enumerate("ABCDEFGH")}, individuals=1000
    ),
}


def standardised(responses: Floats) -> Floats:
    """What a careful user would feed a bandit: free of the unit and of trends, with outliers clipped."""
    centred = responses - np.median(responses)
    scale = 2 * np.quantile(np.abs(centred), 0.8) or 1.0
    clipped = np.clip(centred / scale, -1.5, 1.5)
    return clipped - clipped.mean()


class Peer(System):
    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.random = realisation.random(type(self).__name__)
        self.low = experiment.bounds[0]

    def draw(self, probabilities: Floats) -> Ints:
        tickets = self.random.random((len(probabilities), 1))
        return (tickets > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


class Thompson(Peer):
    """Each individual tries every arm, then samples from a flat prior's posterior. Only noise is pooled."""

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.counts, self.means = np.zeros((2, realisation.size, self.arm_count))
        self.squares, self.repeats = 0.0, 0

    def choose(self, period: Period) -> Ints:
        counts, means = self.counts[period.present], self.means[period.present]
        noise = np.sqrt(self.squares / self.repeats) if self.repeats else 0.25
        errors = noise / np.sqrt(np.maximum(counts, 1))
        samples = self.random.standard_normal((64, *counts.shape)) * errors + np.where(counts, means, 1e6)
        shares = (samples.argmax(axis=2)[..., None] == np.arange(self.arm_count)).mean(axis=0)
        above = np.maximum(shares - self.low, 0)
        return self.draw(
            self.low + above / above.sum(axis=1, keepdims=True) * (1 - self.arm_count * self.low)
        )

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        if len(arms):
            cells = period.present, arms
            errors, counts = standardised(responses) - self.means[cells], self.counts[cells]
            self.squares += float(np.sum(errors**2 * counts / (counts + 1)))
            self.repeats += np.count_nonzero(counts)
            self.means[cells] += errors / (counts + 1)
            self.counts[cells] += 1


class Mabwiser(Peer):
    """LinUCB on an intercept and a one-hot id, so that ridge regression pools. It explores uniformly too.

    Its cost is cubic in the number of ids, so each block of individuals has a model of its own.
    """

    block, alpha, l2_lambda = 200, 0.2, 2.0

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        self.models: dict[int, MAB] = {}
        self.contexts = np.column_stack((np.eye(self.block), np.ones(self.block)))

    def blocks(self, period: Period):
        numbers, places = np.divmod(period.present, self.block)
        for number in np.unique(numbers):
            yield number, numbers == number, self.contexts[places[numbers == number]]

    def choose(self, period: Period) -> Ints:
        arms = self.random.integers(self.arm_count, size=len(period.present))
        greedy = arms.copy()
        for number, rows, contexts in self.blocks(period):
            if number in self.models:
                greedy[rows] = self.models[number].predict(contexts)
        return np.where(self.random.random(len(arms)) < self.arm_count * self.low, arms, greedy)

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        rewards = standardised(responses) if len(arms) else responses
        for number, rows, contexts in self.blocks(period):
            if number not in self.models:
                policy = LearningPolicy.LinUCB(alpha=self.alpha, l2_lambda=self.l2_lambda)
                self.models[number] = MAB(list(range(self.arm_count)), policy)
            self.models[number].partial_fit(arms[rows], rewards[rows], contexts)


class VowpalWabbit(Peer):
    """The set-up of its personalisation tutorial: the id crossed with the arm, and epsilon-greedy."""

    options = ""  # No other learning rate, estimator or explorer that was tried did better on `TUNED`.

    def __init__(self, realisation: Realisation, experiment: Experiment) -> None:
        super().__init__(realisation, experiment)
        epsilon = self.arm_count * self.low
        self.model = Workspace(f"--cb_explore_adf -q UA -b 22 --quiet --epsilon {epsilon} {self.options}")
        self.actions = [f"|Action arm={arm}" for arm in range(self.arm_count)]

    def lines(self, individual: int) -> list[str]:
        return [f"shared |User id={individual}", *self.actions]

    def choose(self, period: Period) -> Ints:
        predictions = [self.model.predict(self.lines(individual)) for individual in period.present.tolist()]
        self.probabilities = np.reshape(predictions, (-1, self.arm_count))
        return self.draw(self.probabilities)

    def learn(self, period: Period, arms: Ints, responses: Floats) -> None:
        costs = -standardised(responses) if len(arms) else responses
        for row in self.random.permutation(len(arms)):
            lines, arm = self.lines(period.present[row]), arms[row]
            lines[1 + arm] = f"0:{costs[row]:.6f}:{self.probabilities[row, arm]:.6f} {lines[1 + arm]}"
            self.model.learn(lines)


def core(policy: str, context: list[str] | None = None, **others: object) -> MakeSystem:
    settings = {"policy": policy, "context": context, **others}
    return lambda realisation, _: CorePolicy(realisation, experiment_for(realisation.world, **settings))


SYSTEMS: dict[str, MakeSystem] = {
    "RCT": Rct,
    "RITA": core("rita"),
    "Thompson": Thompson,
    "MABWiser": Mabwiser,
    "Vowpal Wabbit": VowpalWabbit,
    "Pooled": core("pooled"),
    "With `context = []`": core("pooled", []),
}


def play(world: World, seeds: int) -> dict[str, list[Track]]:
    systems = {name: make for name, make in SYSTEMS.items() if name != "RITA" or len(world.arms) == 2}
    experiment = experiment_for(world, policy="pooled")
    seeds *= max(1, min(1000 // world.individuals, 4))  # Small worlds vary more.
    runs = [run(Realisation(world, FIRST_SEED + seed), experiment, systems) for seed in range(seeds)]
    return {name: [tracks[name] for tracks in runs] for name in systems}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def with_error(values: list[float]) -> str:
    mean = Mean.of(values)
    return f"{mean.mean:.2f}" + ("" if mean.error is None else f" ± {mean.error:.2f}")


def compare(worlds: dict[str, World], seeds: int) -> None:
    switch_rates, regret_shares, switch_shares = {}, [], []
    heading("Regret", *SYSTEMS, "Floor", "Avoidable, pooled / RITA")
    for name, world in worlds.items():
        tracks = play(world, seeds)
        regrets = {system: [track.regret for track in runs] for system, runs in tracks.items()}
        rates = {system: np.mean([track.switch_rate for track in runs]) for system, runs in tracks.items()}
        floor, share = np.mean([track.regret_floor for track in tracks["Pooled"]]), ""
        if "RITA" in tracks:
            regret_shares.append((np.mean(regrets["Pooled"]) - floor) / (np.mean(regrets["RITA"]) - floor))
            switch_shares.append((rates["Pooled"] - FLOOR_SWITCH_RATE) / (rates["RITA"] - FLOOR_SWITCH_RATE))
            share = f"{regret_shares[-1]:.2f}"
        row(name, *(with_error(regrets[s]) if s in tracks else "" for s in SYSTEMS), f"{floor:.2f}", share)
        switch_rates[name] = [f"{rates[system]:.3f}" if system in tracks else "" for system in SYSTEMS]
        switch_rates[name].append(share and f"{switch_shares[-1]:.2f}")
    heading("Switch rate", *SYSTEMS, f"Above {FLOOR_SWITCH_RATE}, pooled / RITA")
    for name, cells in switch_rates.items():
        row(name, *cells)
    print()
    for what, shares in (("avoidable regret", regret_shares), ("excess switching", switch_shares)):
        if shares:
            print(
                f"Pooled's share of RITA's {what}: median {np.median(shares):.2f}, worst {max(shares):.2f}."
            )


def close_times(world: World, experiment: Experiment) -> tuple[float, float]:
    """Median CPU seconds to decide a period, and to encode its decisions as well."""
    realisation, simulator, times_s = Realisation(world, FIRST_SEED), Simulator(experiment), []
    rows = np.arange(realisation.size)
    for who in np.array_split(rows, 100):
        attributes = realisation.attributes_of(who) if experiment.context else ()
        simulator.enroll([realisation.names[number] for number in who], attributes)
    for period in realisation.periods():
        simulator.send(rows, period.under(simulator.arms(rows)))
        started_s = time.process_time()
        closed = simulator.close()
        decided_s = time.process_time()
        for decisions in closed.decisions:
            for _ in decisions.encode():
                pass
        times_s.append((decided_s - started_s, time.process_time() - started_s))
    deciding_s, closing_s = map(statistics.median, zip(*times_s, strict=True))
    return deciding_s, closing_s


def time_closes() -> None:
    heading("Individuals", "CPU ms", "RITA", "Pooled", "Ratio", "Pooled, eight arms")
    for individuals in (2000, 20_000, 100_000, 1_000_000):
        times = []
        for policy, arms in (("rita", "AB"), ("pooled", "AB"), ("pooled", "ABCDEFGH")):
            world = NOISY.but(individuals=individuals, periods=12, arms=dict.fromkeys(arms, TWO.arms["A"]))
            times.append(close_times(world, experiment_for(world, policy=policy)))
        for what, rita, pooled, eight in zip(("decide", "decide and encode"), *times, strict=True):
            cells = (
                f"{rita * 1000:.1f}",
                f"{pooled * 1000:.1f}",
                f"{pooled / rita:.2f}",
                f"{eight * 1000:.1f}",
            )
            row(f"{individuals:,}", what, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=("regret", "close"))
    parser.add_argument("--kdd", type=Path, help="kddcup_algebra05.csv, for its attendance")
    parser.add_argument("--world", choices=[*TUNED, *UNTUNED], metavar="NAME", help="only this row")
    arguments = parser.parse_args()
    if arguments.only != "close":
        worlds = TUNED | UNTUNED
        if arguments.world:
            worlds = {arguments.world: worlds[arguments.world]}
        elif arguments.kdd:
            log = read_log(arguments.kdd, individual="user_id", time="timestamp", value="correct")
            worlds["Attendance of KDD Cup 2010"] = NOISY.attending(Attendance.of(log.who, log.periods))
        else:
            print("Leaving out real attendance, as --kdd names no file.", file=sys.stderr)
        compare(worlds, arguments.seeds)
    if arguments.only != "regret":
        time_closes()


if __name__ == "__main__":
    main()
