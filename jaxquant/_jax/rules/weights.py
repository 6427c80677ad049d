"""The rules of the operations that prepare a weight for the product."""

from typing import Any

from jax import lax

from jaxquant._basics.types import Array
from jaxquant._jax.axes import LogicalAxes, MeshAxes, Specs, numbered
from jaxquant._jax.call import Inputs, Results, Run
from jaxquant._jax.rules.common import RULES, Rules, loop, loop_over_stack, pick
from jaxquant._ops.operation import Operation, Spec
from jaxquant._ops.weights import SUM_ROWS, TRANSPOSE


def _axes(operation: Operation, options: Any, inputs: Specs, results: list[Spec]) -> LogicalAxes:
    if "index" in inputs:
        return LogicalAxes({"values": (None, "n", "k"), "index": ()}, [("n", None)], {})
    rows = numbered(len(results[0].shape) - 1)
    return LogicalAxes({"values": (*rows, "k")}, [(*rows, None)], {})


def _batch(run: Run, operation: Operation, options: Any, mapped: Inputs, shared: Inputs) -> Results:
    if "index" in mapped or "index" in shared:
        return loop_over_stack(run, operation, options, mapped, shared)
    return run(operation, options, **mapped)


def _psum(run: Run, operation: Operation, options: Any, inputs: Inputs, over: MeshAxes) -> Results:
    return (lax.psum(run(operation, options, **inputs)[0], over),)


def _sum_rows(options: Any, values: Array, index: Array = None) -> Results:
    return (pick(values, index).sum(-1, "int32", keepdims=True),)


RULES[SUM_ROWS] = Rules(_axes, _batch, _sum_rows, reduce=_psum)
RULES[TRANSPOSE] = Rules(
    axes=lambda *_: LogicalAxes({"values": ("n", "k")}, [("k", "n")], {}),
    batch=loop,
    reference=lambda options, values: (values.T,),
)
