"""Rules about the source that keep a new operation, or a new release of a framework, safe."""

import ast
from pathlib import Path

import pytest

import jaxquant as jq
from jaxquant._jax.axes import label_by_role
from jaxquant._jax.call import Runner
from jaxquant._jax.rules.matmul import sum_partial_products
from jaxquant._ops.matmul import MatmulOptions
from jaxquant._ops.operation import Input, NoOptions, Operation, Role, Spec
from jaxquant._ops.quantize import QUANTIZE, QuantizeOptions, choose_rule

from support import data

PACKAGE = Path(jq.__file__).parent


def dotted_names(tree):
    """Every imported name in full, and every chain of attributes that starts from one."""
    imported = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            imported[alias.asname or alias.name] = name
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in imported and rest.replace(".", "").isidentifier():
                yield f"{imported[root]}.{rest}"


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_private_names_of_a_framework_are_in_one_module(framework):
    def is_private(name):
        root, *parts = name.split(".")
        private = any(part.startswith("_") and not part.endswith("__") for part in parts)
        return root == framework and private and not name.startswith("torch.ops.jaxquant")

    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(map(is_private, dotted_names(ast.parse(path.read_text("utf-8")))))
    }
    assert users == {f"_{framework}/private.py"}


def test_a_role_that_a_rule_does_not_know_is_an_error():
    operation = Operation("new", {"b_new": Input(Role.PARAMETER)}, NoOptions, None, native=False)
    with pytest.raises(NotImplementedError, match="b_new"):
        label_by_role(operation, {"b_new": Spec((4,), "float32")}, {Role.BIAS: ("n",)})
    options = MatmulOptions("float32", block_scaled=False, fast_accum=False)
    with pytest.raises(NotImplementedError, match="b_new"):
        sum_partial_products(Runner(None, operation, options), {"b_new": data.floats((4,))}, ("x",))


def test_an_operation_is_registered_once():
    with pytest.raises(ValueError, match="already an operation named quantize"):
        Operation("quantize", {}, NoOptions, None)


def test_an_unknown_producer_rule_or_dtype_is_an_error():
    known = QuantizeOptions("fp8_row", 1, -1)
    for options in (known._replace(producer="gelu"), known._replace(rule="fp8_e5m2")):
        with pytest.raises(ValueError, match="unknown producer or rule"):
            QUANTIZE.rule(options, x=Spec((2, 8), "float32"))
    with pytest.raises(TypeError, match="float8_e5m2"):
        choose_rule("float8_e5m2", jq.PER_ROW)
