"""Every fault, and the means to inject several in turn. The quick set and the soak both draw from here."""

from tests.faults.kinds import FAULTS, brokers, final, network, redis, snapshots, upstream, workers  # noqa: F401


def suffer(trial, names, on_survived=lambda name: None):
    """Injects these faults in turn, and checks the experiment against a run without them."""
    for name in names:
        assert FAULTS[name].fits(trial.setup), name
        if FAULTS[name].final:
            trial.check()
        FAULTS[name].inject(trial)
        if not FAULTS[name].final:
            trial.recover()
        on_survived(name)
    if not FAULTS[names[-1]].final:
        trial.check()
