"""The rules of the operations that prepare a weight for the product."""

from typing import Any

from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import LogicalAxes, MeshAxes, Specs, numbered
from jaxquant._jax.call import Call, Inputs, Results, Runner
from jaxquant._jax.rules.common import RULES, Rules, loop, loop_over_stack, pick
from jaxquant._ops.operation import Spec
from jaxquant._ops.weights import SUM_ROWS, TRANSPOSE


def _axes(call: Call, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    rows = numbered(len(results[0].shape) - 1)
    if "index" in inputs:
        return LogicalAxes({"values": (None, *rows, "k"), "index": ()}, [(*rows, None)], {})
    return LogicalAxes({"values": (*rows, "k")}, [(*rows, None)], {})


def _batch(op: Runner, mapped: Inputs, shared: Inputs) -> Results:
    if "index" in mapped or "index" in shared:
        rank = mapped["values"].ndim - 2 if "values" in mapped else shared["values"].ndim - 1
        return loop_over_stack(op, mapped, shared, rank)
    return op(**mapped)


def _psum(op: Runner, inputs: Inputs, over: MeshAxes) -> Results:
    return (lax.psum(op(**inputs)[0], over),)


def _sum_rows(options: Any, values: Array, index: Array = None) -> Results:
    return (pick(values, index).sum(-1, "int32", keepdims=True),)


RULES[SUM_ROWS] = Rules(_axes, _batch, _sum_rows, reduce=_psum)
RULES[TRANSPOSE] = Rules(
    axes=lambda *_: LogicalAxes({"values": ("n", "k")}, [("k", "n")], {}),
    batch=loop,
    reference=lambda options, values: (values.T,),
)
