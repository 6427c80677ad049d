"""`quantize_model` with an example: finds the weights of any layer by tracing the model's call."""

import dataclasses
import gc
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from jaxquant._models import conversion
from jaxquant._models.conversion import Report
from jaxquant._transform import params
from jaxquant._transform.weight import Form
from jaxquant.flax import _graph
from jaxquant.flax._call import Path, class_in_8_bits, trace_call
from jaxquant.flax._kernel import QuantizedKernel
from jaxquant.flax._variable import QuantizedParam


def _plan(
    model: Any, scheme: str, skip: str | Iterable[str], example: tuple[Any, ...]
) -> tuple[dict[Path, Form], Report]:
    nodes = dict(_graph.walk(model))
    skipped = {id(nodes[path]) for path in conversion.skipped_paths(skip, nodes)}
    program, paths, *_ = trace_call(type(model).__call__, model, example, {})
    names, floats = [_graph.name_of(path[1:]) for path in paths], {}
    for path, name in zip(paths, names, strict=True):
        variable = _graph.node_at(model, path[1:])
        if id(variable) in skipped:
            floats[name] = conversion.SKIPPED
        elif isinstance(variable, nnx.LoRAParam):
            floats[name] = params.LORA
        elif isinstance(variable, nnx.Variable) and isinstance(
            variable.get_raw_value(), jax.ShapeDtypeStruct
        ):
            raise TypeError(
                f"model is abstract, at {name!r}: call quantize_model inside the function that "
                "nnx.eval_shape is given"
            )
    forms, report = params.plan(program, scheme, names, floats)
    kernels = [path for path, node in nodes.items() if isinstance(node, QuantizedKernel)]
    report = dataclasses.replace(
        report, left=report.left | dict.fromkeys(kernels, conversion.ALREADY)
    )
    return {paths[place][1:]: form for place, form in forms.items()}, report


def quantize_by_example(model: Any, scheme: str, skip: str | Iterable[str], example: Any) -> Report:
    if not isinstance(example, tuple):
        raise TypeError(
            f"example must be a tuple of arguments to the model, got {type(example).__name__}"
        )
    if not callable(model):
        raise TypeError(
            f"example needs a model with a __call__, which {type(model).__name__} lacks"
        )
    forms, report = _plan(model, scheme, skip, example)
    gc.collect()  # tracing leaves reference cycles, which would keep the float weights alive
    holders = _graph.holders_in([model])
    if not hasattr(model, "_calls_in_8_bits"):
        object.__setattr__(model, "__class__", class_in_8_bits(model.__class__))
    for path, form in forms.items():  # each float weight is freed before the next is quantised
        floats = _graph.node_at(model, path)
        _graph.replace(floats, QuantizedParam(floats, form, _graph.name_of(path)), holders)
    return dataclasses.replace(report, share=_graph.share_in_8_bits(model))
