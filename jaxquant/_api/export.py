"""What `jax.export` needs to know."""

import jax

from jaxquant._jax.kernels import TARGETS


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this package's kernels."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS.values()]
