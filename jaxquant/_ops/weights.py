"""The shape rules of the operations that prepare a weight for the product."""

from jaxquant._basics.types import CODES, INT8
from jaxquant._ops.operation import Input, NoOptions, Operation, Outputs, Role, Spec, check_matrix


def _sum_rows_rule(options: NoOptions, values: Spec, index: Spec | None = None) -> Outputs:
    check_matrix("values", values, [INT8])
    rows = values.shape[:-1] if index is None else values.shape[1:-1]
    return Outputs((Spec((*rows, 1), "int32"),))


def _transpose_rule(options: NoOptions, values: Spec) -> Outputs:
    check_matrix("values", values, CODES)
    rows, columns = values.shape
    return Outputs((Spec((columns, rows), values.dtype),))


_VALUES = {"values": Input(Role.WEIGHT, strided=True)}
SUM_ROWS = Operation(
    "sum_rows", _VALUES | {"index": Input(Role.INDEX)}, NoOptions, _sum_rows_rule, results=("sums",)
)
TRANSPOSE = Operation("transpose", _VALUES, NoOptions, _transpose_rule)
