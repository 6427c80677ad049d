"""All that JAX needs to know about each operation, in a module named as the one in `_ops`."""

from jaxquant._basics.extras import import_submodules
from jaxquant._jax.rules.common import RULES
from jaxquant._ops.operation import OPERATIONS

import_submodules(__name__)  # each adds to `RULES`
if _missing := [name for name, operation in OPERATIONS.items() if operation not in RULES]:
    raise NotImplementedError(f"{__name__} has no rules for {', '.join(_missing)}")
