"""Policies, one a file. The file's name is the `policy` setting, and its `POLICY` is the class."""

import importlib
import pkgutil

from stream_rita.core.policies.base import Policy, PolicySettings

POLICIES = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")


def load_policy(experiment: PolicySettings) -> Policy:
    if experiment.policy not in POLICIES:
        raise ValueError(f"policy {experiment.policy!r} is unknown; choose from {', '.join(POLICIES)}")
    policy: type[Policy] = importlib.import_module(f"{__name__}.{experiment.policy}").POLICY
    return policy(experiment)
