"""Reads a jaxpr, without running it, for all that it does with some of its inputs."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jaxquant._jax import private
from jaxquant._transform import calls, shards, view_rules
from jaxquant._transform.products import PRODUCTS, Product, as_product
from jaxquant._transform.views import UNKNOWN, Untrackable, View

WITH_PARAMETERS = "a product with other parameters"
_TOP_K = "top_k", "approx_top_k"
_REARRANGEMENTS = {*view_rules.IDENTITIES, "broadcast_in_dim", "reshape", "squeeze", "transpose"}


class Flow(NamedTuple):
    """What is known of one array. A view's source is a leaf's number; sets of those are bits."""

    view: View | None = None
    has_parameters: bool = False
    has_data: bool = False  # whether anything but parameters and scalars went into it
    latest: int = 0  # the weights whose products lead here, past no other product
    product_of: int = 0  # the weight whose product this is, rearranged or scaled at most


class Use(NamedTuple):
    """A view is multiplied, or goes to some `other` operation. With neither, it is cut up."""

    view: View
    product: Product | None = None
    other: str | None = None
    after: int = 0  # the weight whose product is the other operand
    result: Any = None  # the variable that a product with other parameters gives


def _merged(flows: Sequence[Flow]) -> Flow:
    has_parameters, has_data, latest = False, False, 0
    for flow in flows:
        has_parameters |= flow.has_parameters
        has_data |= flow.has_data
        latest |= flow.latest
    return Flow(None, has_parameters, has_data, latest)


def _constant(aval: Any) -> Flow:
    return Flow(has_data=bool(getattr(aval, "shape", ())))


def _operands(flows: Sequence[Flow]) -> list[Any]:
    return [flow.view or UNKNOWN for flow in flows]


@dataclasses.dataclass
class Walker:
    uses: list[Use] = dataclasses.field(default_factory=list)
    ranked: int = 0  # the weights whose products lead to a top-k, past no other product

    def walk(self, closed: Any, inputs: Sequence[Flow]) -> list[Flow]:
        jaxpr, _ = calls.open_jaxpr(closed)
        flows = {var: _constant(var.aval) for var in jaxpr.constvars}
        flows.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Flow]:
            return [_constant(a.aval) if isinstance(a, Literal) else flows[a] for a in atoms]

        for eqn in jaxpr.eqns:
            flows.update(zip(eqn.outvars, self._step(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def consume(self, flow: Flow, operation: str) -> Flow:
        """Notes that an operation needs the floats, if this is a view."""
        if flow.view is None:
            return flow
        self.uses.append(Use(flow.view, other=operation))
        return flow._replace(view=None)

    def _step(self, eqn: Any, flows: list[Flow]) -> list[Flow]:
        kind = calls.kind_of(eqn)
        if kind in PRODUCTS:
            return [self._product(eqn, flows)]
        if kind in calls.PLAIN_CALLS:
            results = self.walk(calls.body_of(eqn), flows)
            if calls.needs_its_rule(eqn, _operands(flows)):
                return [self.consume(flow, kind) for flow in results]
            return results
        if kind in ("scan", "while", "cond", "shard_map"):
            return self._control_flow(kind, eqn, flows)

        merged = _merged(flows)
        if any(flow.view for flow in flows):
            if views := self._follow(eqn, flows):
                return [merged._replace(view=view) for view in views]
            for flow in flows:
                self.consume(flow, kind)
        if kind in _TOP_K:
            self.ranked |= merged.latest
        if kind in _REARRANGEMENTS:
            merged = merged._replace(product_of=flows[0].product_of)
        elif kind in ("mul", "div"):
            arrays = [
                f for f, a in zip(flows, eqn.invars, strict=True) if math.prod(a.aval.shape) != 1
            ]
            merged = merged._replace(product_of=arrays[0].product_of if len(arrays) == 1 else 0)
        if not (merged.has_parameters or merged.has_data):
            return [_constant(var.aval) for var in eqn.outvars]
        return [merged] * len(eqn.outvars)

    def _follow(self, eqn: Any, flows: list[Flow]) -> list[View] | None:
        if not eqn.primitive.name.startswith("all_gather") or (view := flows[0].view) is None:
            return view_rules.follow(eqn, _operands(flows))
        if whole := shards.gathered(eqn, view):
            self.uses.append(Use(view))
        return whole

    def _product(self, eqn: Any, flows: list[Flow]) -> Flow:
        result = _merged(flows)._replace(latest=0)
        sides = [side for side in (0, 1) if flows[side].view and flows[1 - side].has_data]
        # If both are views, the smaller is a row of an embedding.
        chosen = max(sides, key=lambda side: eqn.invars[side].aval.size, default=None)
        for side, flow in enumerate(flows[:2]):
            if flow.view and side == chosen and (product := as_product(eqn, side)):
                self.uses.append(Use(flow.view, product, after=flows[1 - side].product_of))
                result = result._replace(
                    latest=1 << flow.view.source, product_of=1 << flow.view.source
                )
            elif flow.view and not flows[1 - side].has_data:
                self.uses.append(Use(flow.view, other=WITH_PARAMETERS, result=eqn.outvars[0]))
            else:
                self.consume(flow, eqn.primitive.name)
        return result

    def _control_flow(self, kind: str, eqn: Any, flows: list[Flow]) -> list[Flow]:
        """Only the views that it hands back unchanged come out of it as views."""
        kept = calls.handed_back(eqn, _operands(flows))
        results = getattr(self, f"_{kind}")(eqn, flows, kept)
        return [
            flows[kept[i]] if i in kept else self.consume(f, kind) for i, f in enumerate(results)
        ]

    def _loop(self, kind: str, step: Any, carry: list[Flow], kept: dict[int, int]) -> list[Flow]:
        """Walks a loop's body until it teaches nothing more of the carry."""
        carry = [flow if i in kept else self.consume(flow, kind) for i, flow in enumerate(carry)]
        count = len(self.uses)
        while True:
            results: list[Flow] = step(carry)
            pairs = enumerate(zip(carry, results, strict=False))
            widened = [pair[0] if i in kept else _merged(pair) for i, pair in pairs]
            if widened == carry:
                # A loop may run no times, and so give its first carry.
                ends = zip(carry, results, strict=False)
                return [a._replace(view=b.view) for a, b in ends] + results[len(carry) :]
            carry = widened
            del self.uses[count:]

    def _scan(self, eqn: Any, flows: list[Flow], kept: dict[int, int]) -> list[Flow]:
        start, carried = private.scan_counts(eqn)
        stop = start + carried
        layers = [f._replace(view=f.view.pick(0, UNKNOWN)) if f.view else f for f in flows[stop:]]
        return self._loop(
            "scan",
            lambda carry: self.walk(calls.body_of(eqn), flows[:start] + carry + layers),
            flows[start:stop],
            kept,
        )

    def _while(self, eqn: Any, flows: list[Flow], kept: dict[int, int]) -> list[Flow]:
        body, start = calls.while_operands(eqn)

        def step(carry: list[Flow]) -> list[Flow]:
            self.walk(eqn.params["cond_jaxpr"], flows[:body] + carry)
            return self.walk(eqn.params["body_jaxpr"], flows[body:start] + carry)

        return self._loop("while", step, flows[start:], kept)

    def _cond(self, eqn: Any, flows: list[Flow], kept: dict[int, int]) -> list[Flow]:
        branches = [self.walk(branch, flows[1:]) for branch in eqn.params["branches"]]
        consume = functools.partial(self.consume, operation="cond")
        return [
            _merged([flows[0], *(own if i in kept else map(consume, own))])
            for i, own in enumerate(zip(*branches, strict=True))
        ]

    def _shard_map(self, eqn: Any, flows: list[Flow], kept: dict[int, int]) -> list[Flow]:
        def shard(flow: Flow, spec: Any) -> Flow:
            if flow.view is None:
                return flow
            try:
                changes = shards.sharded_digits(flow.view, spec, eqn.params["mesh"])
            except Untrackable:
                return self.consume(flow, "shard_map")
            self.uses.append(Use(view := flow.view.with_digits(changes)))
            return flow._replace(view=view)

        return self.walk(calls.body_of(eqn), list(map(shard, flows, eqn.params["in_specs"])))
