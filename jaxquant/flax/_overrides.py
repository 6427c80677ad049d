"""Finds what changes a float layer's product from outside, and would be lost in 8 bits."""

import warnings
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

_DEFAULT_HOOKS = {
    "dot_general": jax.lax.dot_general,
    "dot_general_cls": None,
    "einsum_op": jnp.einsum,
    "promote_dtype": dtypes.promote_dtype,
}


def _custom_hook(layer: Any) -> str | None:
    for hook, default in _DEFAULT_HOOKS.items():
        if getattr(layer, hook, None) not in (None, default):
            return hook
    return None


def find_override(layer: Any) -> str | None:
    """Why a float layer must stay so, if it must."""
    if hook := _custom_hook(layer):
        return f"it has its own {hook}"
    if hasattr(layer, "kernel_lora_a"):
        return "Qwix adds its LoRA adapter only to a float product"
    if isinstance(layer.kernel, nnx.LoRAParam):
        return "its kernel is a LoRAParam, which is to be trained"
    return None


def check_no_override(layer: Any) -> None:
    """For each call of a quantised layer, which may have been changed since it was converted."""
    if hook := _custom_hook(layer):
        raise ValueError(
            f"{type(layer).__name__} multiplies in 8 bits and would ignore its {hook}. Set that "
            "before quantize_model, which then leaves the layer in float"
        )
    if not hasattr(layer, "qwix_path"):  # Qwix sets it on every module of a model that it wraps
        return
    qwix, pallas = import_module("qwix"), import_module("qwix.pallas")

    rule = pallas.get_current_rule("einsum" if isinstance(layer, nnx.Einsum) else "dot_general")
    path = ".".join(map(str, layer.qwix_path)) or "the model"
    if isinstance(rule, qwix.LoraRule):
        raise ValueError(
            f"Qwix cannot add a LoRA adapter to {path}, which is quantised. Apply Qwix before "
            "quantize_model, which then leaves the adapted layers in float; or use nnx.LoRA"
        )
    if rule is not None and rule.weight_qtype is not None:
        warnings.warn(f"Qwix's rule has no effect on {path}, which is quantised", stacklevel=3)
