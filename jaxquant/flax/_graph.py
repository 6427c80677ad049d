"""Finds and replaces the nodes of an NNX model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jaxquant.flax._kernel import QuantizedVariable
from jaxquant.flax._stand_in import StandIn

# The state of a run, which belongs to one copy of a model.
RUNNING_STATE = nnx.RngState, nnx.Cache, nnx.Intermediate

# By a node's id, the modules and attributes that hold it.
Holders = dict[int, list[tuple[Any, Any]]]


def walk(node: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every module and variable, at each of its paths: Flax's own walk visits a shared one once."""
    if id(node) in above:
        return
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, nnx.Variable):
        yield path, node
    elif isinstance(node, nnx.Pytree):
        yield path, node
        children = vars(node).items()
    elif isinstance(node, dict | list | tuple):
        children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield from walk(child, f"{path}.{key}" if path else str(key), (*above, id(node)))


def is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def holders_in(roots: Iterable[Any]) -> Holders:
    holders: Holders = {}
    modules = [root for root in roots if isinstance(root, nnx.Pytree)]
    for module in modules:
        for name, value in vars(module).items():
            for child in filter(is_node, jax.tree.leaves(value, is_node)):
                if id(child) not in holders and isinstance(child, nnx.Pytree):
                    modules.append(child)
                holders.setdefault(id(child), []).append((module, name))
    return holders


def replace(old: Any, new: Any, holders: Holders) -> None:
    """Also where a module holds `old` inside a plain container."""
    for module, name in holders[id(old)]:
        attributes: Any = vars(module)
        attributes[name] = jax.tree.map(
            lambda a: new if a is old else a, attributes[name], is_leaf=is_node
        )


def node_at(root: Any, path: Iterable[Any]) -> Any:
    """`path` is one of a state's."""
    for key in path:
        is_container = isinstance(root, Mapping) or not isinstance(key, str)
        root = root[key] if is_container else getattr(root, key)
    return root


def flat_state(root: Any) -> dict[tuple[Any, ...], Any]:
    return dict(nnx.to_flat_state(nnx.state(root)))


def name_of(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def is_parameter(value: Any) -> bool:
    others = *RUNNING_STATE, nnx.BatchStat, QuantizedVariable
    return isinstance(value, nnx.Variable) and not isinstance(value, others)


def share_in_8_bits(model: nnx.Module) -> float:
    nodes = {id(node): node for _, node in walk(model)}.values()
    coded = sum(node.size for node in nodes if isinstance(node, StandIn))
    arrays = jax.tree.leaves(list(filter(is_parameter, nodes)))
    return coded / max(coded + sum(a.size for a in arrays if getattr(a, "ndim", 0) > 1), 1)
