"""Carries over to a model and its arguments what a call has assigned to in their traced copies."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jaxquant.flax import _graph

_FLAX_OWN = "_pytree__"  # starts the names of a module's bookkeeping

# For the number of a container, its entries that are new and the keys that are gone.
Changes = list[tuple[int, list[tuple[Any, Any]], list[Any]]]


def _entries(node: Any) -> dict[Any, Any]:
    if isinstance(node, dict):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return {key: value for key, value in vars(node).items() if not key.startswith(_FLAX_OWN)}


def _is_container(node: Any) -> bool:
    return isinstance(node, dict | list | tuple | nnx.Pytree) or (
        dataclasses.is_dataclass(node) and hasattr(node, "__dict__")
    )


class Edits:
    """Such as `cache["k"] = ...` and `self.position += 1`. Variables are carried over as state."""

    def __init__(self, original: Any, copy: Any) -> None:
        self._originals: list[Any] = []
        self._copies: list[tuple[Any, dict[Any, Any]]] = []  # with their entries before the call
        self._known: set[int] = set()
        self._pair(original, copy)

    def _pair(self, original: Any, copy: Any) -> None:
        if original is copy or id(copy) in self._known:
            return
        self._known.add(id(copy))
        if _is_container(copy) and _is_container(original):
            entries, others = _entries(copy), _entries(original)
            self._originals.append(original)
            self._copies.append((copy, entries))
            for key in entries.keys() & others.keys():
                self._pair(others[key], entries[key])

    def _is_moved(self, value: Any) -> bool:
        """NNX's transformations put a module's variables and children into new containers."""
        leaves = jax.tree.leaves(value, _graph.is_node)
        return any(_graph.is_node(leaf) and id(leaf) in self._known for leaf in leaves)

    def find(self) -> Changes:
        """After the call, in its trace."""
        changes = []
        for number, (copy, before) in enumerate(self._copies):
            after = _entries(copy)
            new = [
                (key, value)
                for key, value in after.items()
                if (key not in before or value is not before[key]) and not self._is_moved(value)
            ]
            gone = [key for key in before if key not in after and not self._is_moved(before[key])]
            if new or gone:
                changes.append((number, new, gone))
        self._copies.clear()  # their tracers must not outlive the trace
        return changes

    def apply(self, changes: Changes) -> None:
        """`changes` are those that `find` gave, with the results of the run in them."""
        for number, new, gone in changes:
            node = self._originals[number]
            for key in reversed(gone):
                if isinstance(node, dict | list):
                    del node[key]
                else:
                    delattr(node, key)
            for key, value in new:
                _assign(node, key, value)


def _assign(node: Any, key: Any, value: Any) -> None:
    if isinstance(node, list):
        node[key : key + 1] = [value]
    elif isinstance(node, dict):
        node[key] = value
    else:
        leaves = jax.tree.leaves(value, _graph.is_node)
        is_data = isinstance(node, nnx.Pytree) and any(map(nnx.is_data, leaves))
        setattr(node, key, nnx.data(value) if is_data else value)
