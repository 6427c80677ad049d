from collections.abc import Callable
from typing import Any

cuda_version: str | None

class Bridge:
    def __init__(self, tensor_type: type, /) -> None: ...
    def run(self, name: str, operands: tuple[Any, ...], options: dict[str, Any], /) -> None: ...

class Operation:
    name: str
    version: int
    inputs: list[tuple[str, int]]  # each with its bit in the XLA attribute `present`
    outputs: list[tuple[str, int]]
    options: list[tuple[str, int | float | str]]  # each with its default
    def xla_handlers(self) -> dict[str, Any]: ...  # a capsule for each platform

class Signature:
    """All that a call's checks look at in its tensors, or `None` for a tensor that is not plain."""

    def __init__(self, bridge: Bridge, plain_types: tuple[type, ...], /) -> None: ...
    def __call__(self, tensors: tuple[Any, ...], /) -> bytes | None: ...

class Replay:
    """A launch to repeat. `inputs` are positions in `tensors`, and `scratch` holds examples."""

    def __init__(
        self,
        bridge: Bridge,
        name: str,
        options: dict[str, Any],
        inputs: tuple[int | None, ...],
        make_result: Callable[[], Any],
        scratch: tuple[Any, ...],
        /,
    ) -> None: ...
    def __call__(self, tensors: tuple[Any, ...], /) -> Any:
        """The result, or `None` if there is no memory for scratch."""

def operations() -> list[Operation]: ...
def cpu_kernels() -> str: ...
def cpu_levels() -> list[str]:
    """The values of JAXQUANT_CPU_LEVEL up to the one in use, which is the last."""

def cached_onednn_primitives() -> int:
    """Only a build with oneDNN has this function."""

def cuda_devices() -> list[tuple[str, int, int, str]]:
    """The name, compute capability (90 for 9.0), multiprocessors and kernels of each GPU."""

def xla_sequence_handlers() -> dict[str, Any]: ...
def cuda_launch_counts() -> tuple[int, int]:
    """The launches that released the next kernel at their end, and early. Only with CUDA."""

def cuda_matmul_plan(
    device: int,
    m: int,
    n: int,
    k: int,
    fp8: bool,
    block_scaled: bool = False,
    fast_accum: bool = False,
) -> str:
    """The kernel that a product gets. Only a build with CUDA has this function."""
