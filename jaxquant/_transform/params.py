"""`quantize_params`."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._api.weights import check_scheme
from jaxquant._models import conversion
from jaxquant._models.conversion import Report
from jaxquant._transform.encode import encode
from jaxquant._transform.program import Program, check_function, dotted, is_array, is_weight, trace
from jaxquant._transform.selection import select_weights
from jaxquant._transform.weight import Form

LORA = "it is an adapter: an nnx.LoRAParam"


class Plan(NamedTuple):
    forms: dict[int, Form]  # by the weight's place among the leaves
    report: Report


def _size_in_8_bits(form: Form) -> int:
    layout = form.layout
    return math.prod(layout.sizes) + 4 * math.prod(layout.scale_shape)


def plan(
    program: Program,
    scheme: str,
    paths: Sequence[str],
    floats: dict[str, str],
    trains: bool = False,
) -> Plan:
    """What to convert. `paths` are of the parameters' leaves. `floats` says why some must stay."""
    avals = program.jaxpr.in_avals
    names = {leaf: paths[program.places[leaf]] for leaf in range(program.parameters)}
    already = [leaf for leaf in names if is_weight(program.inputs[leaf])]
    chosen, left = select_weights(program, scheme, names, trains)
    for leaf, name in names.items():
        if leaf in already or (name in floats and (leaf in chosen or leaf in left)):
            left[leaf] = conversion.ALREADY if leaf in already else floats[name]
    forms = {
        leaf: Form(*chosen[leaf], avals[leaf].dtype.name) for leaf in chosen if leaf not in left
    }

    matrices = {leaf: avals[leaf].size for leaf in names if avals[leaf].ndim > 1}
    report = Report(
        scheme=scheme,
        converted=tuple(names[leaf] for leaf in forms),
        left={names[leaf]: left[leaf] for leaf in sorted(left)},
        bytes_before=sum(avals[leaf].size * avals[leaf].dtype.itemsize for leaf in forms),
        bytes_after=sum(map(_size_in_8_bits, forms.values())),
        share=sum(matrices.get(leaf, 0) for leaf in (*forms, *already))
        / max(sum(matrices.values()), 1),
    )
    if not forms:
        raise ValueError(f"found no weight to convert.\n{report}")
    return Plan({program.places[leaf]: form for leaf, form in forms.items()}, report)


def _lora_paths(params: Any) -> list[str]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    nodes = jax.tree.leaves_with_path(params, lambda node: isinstance(node, nnx.LoRAParam))
    return [
        dotted(path + inner)
        for path, node in nodes
        if isinstance(node, nnx.LoRAParam)
        for inner, _ in jax.tree.leaves_with_path(node)
    ]


def reasons_to_stay(params: Any, paths: Sequence[str], skip: str | Iterable[str]) -> dict[str, str]:
    """For the leaves that stay in float, whatever the function does with them."""
    skipped = dict.fromkeys(conversion.skipped_paths(skip, paths), conversion.SKIPPED)
    return dict.fromkeys(_lora_paths(params), LORA) | skipped


def quantize_params(
    fn: Callable[..., Any], params: Any, *args: Any, scheme: str, skip: str | Iterable[str] = ()
) -> tuple[Any, Report]:
    """Quantises the leaves of `params` that `fn(params, *args)` multiplies with activations.

    `fn` is traced once, on shapes alone. Returns the parameters for `quantize_fn(fn)` and a report.

    Args:
        scheme: `"int8"`, `"fp8"` or `"fp8-block"`.
        skip: glob patterns over dotted paths such as `blocks.0.mlp.up`. A match is left whole.
    """
    check_function(fn)
    check_scheme(scheme)
    pairs, structure = jax.tree.flatten_with_path(params, is_weight)
    paths, leaves = [dotted(path) for path, _ in pairs], [leaf for _, leaf in pairs]
    if not any(is_array(leaf) or is_weight(leaf) for leaf in leaves):
        raise TypeError(f"params must be a pytree that holds arrays, got {type(params).__name__}")
    floats = reasons_to_stay(params, paths, skip)
    forms, report = plan(trace(fn, params, args, {}), scheme, paths, floats)
    for place, leaf in enumerate(leaves):
        if place in forms:
            leaves[place] = encode(forms[place], leaf)
        elif isinstance(leaf, jax.Array):  # so that either tree can be donated without the other
            leaves[place] = leaf.copy()
    return jax.tree.unflatten(structure, leaves), report
