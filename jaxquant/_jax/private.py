"""Every private name of JAX that jaxquant uses. Look here first when a release breaks it."""

from typing import Any

from jax._src.core import ShardingTypeError
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.named_sharding import DuplicateSpecError

require_devices_during_lowering = prim_requires_devices_during_lowering.add
SHARDING_ERRORS = ShardingTypeError, DuplicateSpecError  # where JAX infers no explicit sharding


def hlo_sharding(array: Any) -> Any:
    return array.sharding._to_xla_hlo_sharding(array.ndim)


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(eqn: Any) -> Any:
    """The mesh axes that a `shard_map` maps."""
    return eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]
