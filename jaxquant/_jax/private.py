"""Every private name of JAX that jaxquant uses. Look here first when a release breaks it."""

from typing import Any

from jax._src.core import ShardingTypeError
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.named_sharding import DuplicateSpecError

require_devices_during_lowering = prim_requires_devices_during_lowering.add
SHARDING_ERRORS = ShardingTypeError, DuplicateSpecError  # where JAX infers no explicit sharding


def hlo_sharding(array: Any) -> Any:
    return array.sharding._to_xla_hlo_sharding(array.ndim)
