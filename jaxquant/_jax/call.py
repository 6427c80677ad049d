"""What a primitive knows about a call, apart from its arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxquant._basics.types import Array, Shape
from jaxquant._ops.operation import Operation, Outputs, Spec

Inputs: TypeAlias = dict[str, Array]
Results: TypeAlias = tuple[Array | None, ...]
Run: TypeAlias = Callable[..., Results]  # takes an operation, its options, and inputs by name


class Runner(NamedTuple):
    """An operation with its options, ready to be called with inputs."""

    run: Run
    operation: Operation
    options: Any

    def __call__(self, **inputs: Array | None) -> Results:
        return self.run(self.operation, self.options, **inputs)

    def with_options(self, **changes: Any) -> "Runner":
        return self._replace(options=self.options._replace(**changes))


class Call(NamedTuple):
    operation: Operation
    options: Any
    names: tuple[str, ...]  # of the inputs that are present
    # For each `vmap` around the call, outermost first, the inputs that have its axis in front.
    mapped: tuple[tuple[str, ...], ...] = ()

    def __repr__(self) -> str:
        return f"{self.options}{self.names}" + "".join(f" vmap{names}" for names in self.mapped)

    def levels(self, name: str) -> list[int]:
        """The `vmap`s whose axes lead this input."""
        return [level for level, names in enumerate(self.mapped) if name in names]

    def batch_shape(self, arrays: Sequence[Any]) -> Shape:
        """The axes that lead every result."""
        sizes: dict[int, int] = {}
        for name, array in zip(self.names, arrays, strict=True):
            sizes.update(zip(self.levels(name), array.shape, strict=False))
        return tuple(sizes[level] for level in range(len(self.mapped)))

    def specs(self, arrays: Sequence[Any]) -> dict[str, Spec]:
        """The inputs of one example."""
        return {
            name: Spec(tuple(array.shape[len(self.levels(name)) :]), array.dtype.name)
            for name, array in zip(self.names, arrays, strict=True)
        }

    def outputs(self, arrays: Sequence[Any]) -> Outputs:
        """The outputs of one example."""
        return self.operation.rule(self.options, **self.specs(arrays))

    def for_each_example(self, function: Callable[..., Results]) -> Callable[..., list[Array]]:
        """Turns a function of one example's inputs, by name, into one of the primitive's arrays."""

        def positional(*arrays: Array) -> list[Array]:
            return present(function(**dict(zip(self.names, arrays, strict=True))))

        batched: Callable[..., list[Array]] = positional
        for names in reversed(self.mapped):
            batched = jax.vmap(batched, [0 if name in names else None for name in self.names])
        return batched


def present(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def as_call(operation: Operation, options: Any, inputs: Inputs) -> tuple[Call, list[Array]]:
    assert inputs.keys() <= operation.inputs.keys(), "the operation has no such input"
    names = tuple(name for name in operation.inputs if inputs.get(name) is not None)
    return Call(operation, options, names), [inputs[name] for name in names]


def with_absent(results: Iterable[Array], outputs: Outputs) -> Results:
    """Puts `None` back where the call has no such result."""
    remaining = iter(results)
    return tuple(None if spec is None else next(remaining) for spec in outputs.results)
