"""A call as data, and the random choices that make one."""

from typing import NamedTuple

import numpy as np


class Call(NamedTuple):
    """A public function and its arguments, which may be NumPy arrays or other calls."""

    name: str
    arguments: dict

    def evaluate(self, find_function):
        arguments = {
            name: value.evaluate(find_function) if isinstance(value, Call) else value
            for name, value in self.arguments.items()
        }
        return find_function(self.name)(**arguments)

    def leaves(self, path=()):
        """The arguments that are not calls, by the names that lead to each."""
        found = {}
        for name, value in self.arguments.items():
            place = (*path, name)
            found |= value.leaves(place) if isinstance(value, Call) else {place: value}
        return found

    def replace(self, changes):
        arguments = dict(self.arguments)
        for (name, *rest), value in changes.items():
            arguments[name] = arguments[name].replace({tuple(rest): value}) if rest else value
        return Call(self.name, arguments)

    def __repr__(self):
        listed = (f"{name}={describe(value)}" for name, value in self.arguments.items())
        return f"{self.name}({', '.join(listed)})"


def call(name, /, **arguments):
    return Call(name, arguments)


def describe(value):
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value) if isinstance(value, Call) else f"{value!r:.40}"


class Dice:
    """A seeded source of choices. Unlike NumPy's own, they are plain Python values."""

    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def shuffled(self, items):
        items = list(items)
        return [items[i] for i in self.rng.permutation(len(items))]

    def seed(self):
        return self.between(0, 2**31)
