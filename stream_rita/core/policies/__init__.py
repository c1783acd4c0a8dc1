"""Finds the policies. A module's name is its `policy` setting, and its `POLICY` is the class."""

import importlib
import pkgutil

from stream_rita.core.policies.base import Policy, PolicySettings

POLICIES = sorted({module.name for module in pkgutil.iter_modules(__path__)} - {"base", "context"})


def load_policy(experiment: PolicySettings) -> Policy:
    if experiment.policy not in POLICIES:
        raise ValueError(f"policy {experiment.policy!r} is unknown; choose from {', '.join(POLICIES)}")
    policy: type[Policy] = importlib.import_module(f"{__name__}.{experiment.policy}").POLICY
    if experiment.context is not None and not policy.takes_context:
        raise ValueError(
            f'the {experiment.policy} policy takes no context; drop it, or set policy = "pooled"'
        )
    return policy(experiment)
