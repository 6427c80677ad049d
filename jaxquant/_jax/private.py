"""Every private name of JAX that jaxquant uses. Look here first when a release breaks it."""

from typing import Any

from jax._src.dispatch import prim_requires_devices_during_lowering

require_devices_during_lowering = prim_requires_devices_during_lowering.add


def hlo_sharding(array: Any) -> Any:
    return array.sharding._to_xla_hlo_sharding(array.ndim)
