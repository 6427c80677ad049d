"""`quantize_fn`."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._api.training import NO_TRAINING, Recipe
from jaxquant._transform import parts
from jaxquant._transform.floats import Floats
from jaxquant._transform.interpreter import evaluator
from jaxquant._transform.params import plan, reasons_to_stay
from jaxquant._transform.program import Program, check_function, dotted, is_weight, trace
from jaxquant._transform.selection import objection
from jaxquant._transform.uses import WITH_PARAMETERS
from jaxquant._transform.variables import with_changes
from jaxquant._transform.views import View


def warn_dequantized(name: str, reason: str, stacklevel: int) -> None:
    warnings.warn(
        f"{name} is dequantised, since {reason}. To keep it in float, name it in skip, or convert "
        "with an example that shows this use",
        stacklevel=stacklevel + 1,
    )


def run(program: Program, name_of: Callable[[int], str], recipe: Recipe = NO_TRAINING) -> Any:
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

    results = evaluator(recipe)(program.jaxpr, inputs)
    results = [program.inputs[returned[i]] if i in returned else r for i, r in enumerate(results)]
    return program.build_result(parts.as_arrays(results, program.jaxpr.jaxpr.outvars))


def _train(program: Program, recipe: Recipe, paths: Sequence[str], floats: dict[str, str]) -> Any:
    """Runs a traced function on float parameters, whose leaves have these `paths`."""
    forms = plan(program, recipe.scheme, paths, floats, trains=True).forms
    views = {
        leaf: View.of(leaf, array.shape, ([axis] for axis in range(array.ndim)))
        for leaf, array in enumerate(program.inputs)
        if program.places[leaf] in forms
    }
    plain = collections.defaultdict(set)
    for use in program.walk(views)[0].uses:
        if use.other == WITH_PARAMETERS:
            plain[use.view.source].add(use.result)
    inputs = list(program.inputs)
    for leaf, view in views.items():
        array = jnp.asarray(inputs[leaf])
        inputs[leaf] = view.replace(source=Floats(array, array, frozenset(plain[leaf])))
    results = evaluator(recipe)(program.jaxpr, inputs)
    return program.build_result(parts.as_arrays(results, program.jaxpr.jaxpr.outvars))


def quantize_fn(
    fn: Callable[..., Any],
    scheme: str | None = None,
    *,
    backward: str | None = None,
    skip: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """Makes `fn(params, *args, **kwargs)` run the products of its weights in 8 bits.

    Args:
        scheme: for training. `params` are then floats, and each weight is quantised at each call.
            Without it, `params` are those that `quantize_params` gives; any other use of one than
            a product gets dequantised values, and warns.
        backward: a scheme for the backward products, which are otherwise in floats.
        skip: with `scheme`, glob patterns over the dotted paths of leaves to leave in float.
    """
    check_function(fn)
    recipe = Recipe.of(scheme, backward)
    skip = tuple(skip) if isinstance(skip, Iterator) else skip  # it is read at every call
    if skip and scheme is None:
        raise TypeError("skip needs a scheme: without one, pass it to quantize_params")

    @functools.wraps(fn, updated=())
    def quantized(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, finish = with_changes(fn, params, args, kwargs)
        program = trace(call, params, args, kwargs)
        has_codes = any(map(is_weight, program.inputs))
        if scheme is not None:
            if has_codes:
                raise TypeError("scheme quantises float weights, but params holds 8-bit ones")
            paths = [dotted(path) for path, _ in jax.tree.leaves_with_path(params)]
            return finish(_train(program, recipe, paths, reasons_to_stay(params, paths, skip)))
        if backward is not None and not has_codes:
            raise TypeError("params holds float weights, so backward needs a scheme to go with it")
        if not has_codes:
            warnings.warn(
                "params holds no 8-bit weight, so fn runs in float: call quantize_params first, or "
                "pass a scheme",
                stacklevel=2,
            )

        def name_of(place: int) -> str:
            path, _ = jax.tree.leaves_with_path((params, args, kwargs), is_weight)[place]
            return dotted(path[1:]) or "params"

        return finish(run(program, name_of, recipe))

    return quantized
