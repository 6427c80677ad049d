"""Immutable containers that are pytrees in JAX, and in torch once it is in use."""

import json
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax


class Pytree:
    """A subclass names its fields: `_arrays` are the children and `_static` the rest."""

    _arrays: ClassVar[tuple[str, ...]]
    _static: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        _CLASSES.append(cls)
        for register in _REGISTRARS:
            register(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def _assign(self, static: Iterable[Any], arrays: Iterable[Any]) -> None:
        for name, value in zip(self._static + self._arrays, (*static, *arrays), strict=True):
            object.__setattr__(self, name, value)

    def _static_values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._static)

    @classmethod
    def _unflatten(cls, static: Iterable[Any], arrays: Iterable[Any]) -> Self:
        """Checks nothing: a transformation may put anything in the place of an array."""
        tree = object.__new__(cls)
        tree._assign(static, arrays)
        return tree

    @classmethod
    def _jax_rules(cls) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Self]]:
        """How JAX reads a tree's static data, and how it builds the tree again."""
        return _getter(cls._static), cls._unflatten


def static_from_json(text: str | bytes) -> Any:
    """Static values hold tuples, which JSON has turned into lists."""

    def restore(value: Any) -> Any:
        return tuple(map(restore, value)) if isinstance(value, list) else value

    return restore(json.loads(text))


def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """Every jitted call flattens every weight, so this is worth doing in C."""
    if len(names) > 1:
        return operator.attrgetter(*names)
    return lambda tree: tuple([getattr(tree, name) for name in names])


def _register_with_jax(cls: type[Pytree]) -> None:
    keys = [jax.tree_util.GetAttrKey(name) for name in cls._arrays]
    arrays, (static, unflatten) = _getter(cls._arrays), cls._jax_rules()
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda tree: ([(key, getattr(tree, key.name)) for key in keys], static(tree)),
        unflatten,
        lambda tree: (arrays(tree), static(tree)),
    )
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxquant.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=static_from_json,
    )


_CLASSES: list[type[Pytree]] = []
_REGISTRARS: list[Callable[[type[Pytree]], None]] = [_register_with_jax]


def for_each_class(register: Callable[[type[Pytree]], None]) -> None:
    """Calls `register` with every subclass of `Pytree`, now and as more are defined."""
    _REGISTRARS.append(register)
    for cls in _CLASSES:
        register(cls)
