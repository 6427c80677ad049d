"""`quantize_fn`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._transform import parts
from jaxquant._transform.interpreter import evaluate
from jaxquant._transform.program import Program, check_function, dotted, is_weight, trace
from jaxquant._transform.selection import objection
from jaxquant._transform.uses import WITH_PARAMETERS


def warn_dequantized(name: str, reason: str, stacklevel: int) -> None:
    warnings.warn(
        f"{name} is dequantised, since {reason}. To keep it in float, name it in skip, or convert "
        "with an example that shows this use",
        stacklevel=stacklevel + 1,
    )


def run(program: Program, name_of: Callable[[int], str]) -> Any:
    """Runs a traced function on its inputs. `name_of` takes a leaf's place among all leaves."""
    views = {i: leaf.view() for i, leaf in enumerate(program.inputs) if is_weight(leaf)}
    walker, returned = program.walk({i: view.replace(source=i) for i, view in views.items()})
    inputs = [views.get(i, leaf) for i, leaf in enumerate(program.inputs)]
    reasons: dict[int, str] = {}
    for use in walker.uses:
        leaf = use.view.source
        if reason := objection(use, views[leaf].source.layout):
            reasons.setdefault(leaf, reason)
        if use.other == WITH_PARAMETERS and inputs[leaf] is views[leaf]:
            inputs[leaf] = program.inputs[leaf].dequantize()  # the interpreter cannot tell these
    for leaf, reason in sorted(reasons.items()):
        warn_dequantized(name_of(program.places[leaf]), reason, stacklevel=3)

    results = evaluate(program.jaxpr, inputs)
    results = [program.inputs[returned[i]] if i in returned else r for i, r in enumerate(results)]
    return program.build_result(parts.as_arrays(results, program.jaxpr.jaxpr.outvars))


def quantize_fn(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `fn(params, *args, **kwargs)` take the `params` that `quantize_params` gives.

    Their products run in 8 bits. Any other use of one gets dequantised values, and warns.
    """
    check_function(fn)

    @functools.wraps(fn, updated=())
    def quantized(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        program = trace(fn, params, args, kwargs)
        if not any(map(is_weight, program.inputs)):
            warnings.warn(
                "params holds no 8-bit weight, so fn runs in float: call quantize_params first",
                stacklevel=2,
            )

        def name_of(place: int) -> str:
            path, _ = jax.tree.leaves_with_path((params, args, kwargs), is_weight)[place]
            return dotted(path[1:]) or "params"

        return run(program, name_of)

    return quantized
