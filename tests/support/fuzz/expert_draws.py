"""Valid calls of the functions for experts. These methods are a part of `Draws`."""

import numpy as np

from support import data
from support.fuzz.calls import call

_INTEGERS = ("int32", "int32", "int32", "int64", "int8", "int16", "uint8", "uint32", "uint64")


class ExpertDraws:
    def expert_count(self):
        return self.dice.pick(1, 2, 3, 5, 8)

    def integers(self, values):
        """In any dtype that holds them, and at times with the ends of its range."""
        limits = np.iinfo(self.dice.pick(*_INTEGERS))
        values = np.asarray(values).clip(max(limits.min, -(2**31)), min(limits.max, 2**31))
        return self.sprinkle(np.asarray(values, limits.dtype), (limits.min, limits.max), 0.15)

    def group_sizes(self, m, experts):
        """They fill the rows, stop short of them, or run past them. Some are 0 or negative."""
        dice = self.dice
        total = dice.pick(m, m, m, dice.between(0, m), m + 9)
        shares = dice.rng.dirichlet(np.full(experts, dice.pick(0.1, 1, 10)))
        return self.integers(self.sprinkle(dice.rng.multinomial(total, shares), (-1, -50), 0.15))

    def ragged_sizes(self):
        """M, E, N and K."""
        if self.dice.chance(0.1):
            return self.size(40), self.dice.between(100, 520), self.size(16), self.size(32)
        m, n, k = (20, 140, 270) if self.small else (400, 300, 600)
        return self.size(m), self.expert_count(), self.size(n), self.size(k)

    def ragged_linear(self):
        dice, (m, experts, n, k), (index, stack) = self.dice, self.ragged_sizes(), self.index()
        dtype = dice.pick("int8", "fp8")
        a_group, b_group = self.groups(dtype)
        arguments = {
            "x": self.floats((m, k)),
            "w": self.maybe_packed(self.quantized((*stack, experts, n, k), dtype, b_group)),
            "group_sizes": self.group_sizes(m, experts),
            "bias": self.floats((experts, n), make=data.summable) if dice.chance(0.6) else None,
            "out_dtype": dice.pick(None, self.dtype()),
            "fast_accum": dice.chance(0.3),
            "index": index,
        }
        if dice.chance(0.3):
            zero_point = dtype == "int8" and dice.chance(0.4)
            return arguments | {"x": self.quantized((m, k), dtype, a_group, zero_point)}
        if dice.chance(0.3):
            keywords = self.keywords((m, k), dtype, a_group) | {"group": a_group}
            if "scale" in keywords or a_group[0] == 1:  # a dynamic scale may not span rows
                arguments |= keywords
        return arguments

    def ragged_dot(self):
        m, experts, n, k = self.ragged_sizes()
        return {
            "lhs": self.floats((m, k)),
            "rhs": self.floats((experts, k, n)),
            "group_sizes": self.group_sizes(m, experts),
            "preferred_element_type": self.dice.pick(None, self.dtype()),
            "scheme": self.dice.pick(*data.SCHEMES),
        }

    def moe(self):
        dice, (index, stack), experts = self.dice, self.index(), self.expert_count()
        rows, top_k = self.rows(8 if self.small else 140), dice.pick(1, 2, 2, 3, 8)
        d, h = self.size(140 if self.small else 400), max(self.size(140 if self.small else 300), 1)
        dtype, first = dice.pick("int8", "fp8"), dice.pick(0, 0, 0, 2, -1, 100)
        group = self.groups(dtype)[1]

        def weight(n, k):
            return self.quantized((*stack, experts, n, k), dtype, group)

        lay_out = dice.pick(lambda w: w, lambda w: w, lambda w: call("pack", w=w))
        pair = call("pair", gate=lay_out(weight(h, d)), up=lay_out(weight(h, d)))
        x = self.floats((*rows, d))
        stray = dice.pick(0, 0, 1)  # ids of other devices' experts
        ids = first + dice.rng.integers(-stray, experts + stray, (*rows, top_k))
        arguments = {
            "x": np.asarray(x / 128 if dtype == "int8" else x, x.dtype),  # no term overflows
            "gate_up": pair if dice.chance(0.4) else lay_out(weight(2 * h, d)),
            "down": self.maybe_packed(weight(d, h)),
            "expert_ids": self.integers(ids),
            "expert_weights": self.floats(ids.shape),
            "activation": dice.pick("silu", "silu", "gelu_tanh"),
            "first_expert": dice.pick(first, self.integers(first)),
            "out_dtype": dice.pick(None, self.dtype()),
            "fast_accum": dice.chance(0.3),
            "index": index,
        }
        if dice.chance(0.7):
            return arguments
        if dtype == "int8" and dice.chance(0.6):
            return arguments | {"symmetric": False}
        power_of_two = dtype == "fp8" and dice.chance(0.5)
        return arguments | {"amax_limit": self.limit(), "power_of_two": power_of_two}
