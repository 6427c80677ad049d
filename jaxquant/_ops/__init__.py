"""The native operations, each described once for both frameworks. csrc/ops is the other half."""

from jaxquant._basics.extras import import_submodules

import_submodules(__name__)  # each registers its operations
