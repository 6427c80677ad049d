"""Valid calls of each public function."""

import math

import numpy as np

from support import data
from support.fuzz.calls import call
from support.fuzz.expert_draws import ExpertDraws
from support.oracle import F32, FP8

PER_TENSOR, PER_ROW, PER_COLUMN = (-1, -1), (1, -1), (-1, 1)
SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0)

QUANTIZERS = (*data.PRODUCERS, "scaled_fp8_quant", "scaled_int8_quant", "per_token_group_quant_fp8")
WEIGHTS = ("quantize_weight", "dequantize")
PRODUCTS = ("scaled_matmul", "linear", "triton_scaled_mm", "cutlass_scaled_mm")
PRODUCTS += ("cutlass_scaled_mm_azp", "onednn_scaled_mm", "onednn_mm", "gated_linear")
EXPERTS = ("ragged_linear", "moe")
# `Quantized`, `pack` and the makers of oneDNN handlers are called for the arguments of these.
FUNCTIONS = QUANTIZERS + WEIGHTS + PRODUCTS + EXPERTS
JAX_FUNCTIONS = ("dot_general", "ragged_dot")
TORCH_OPERATORS = (
    "static_scaled_int8_quant",
    "dynamic_scaled_int8_quant",
    "static_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "dynamic_per_token_scaled_fp8_quant",
    "silu_and_mul_quant",
)


def counts_of(shape, group):
    sides = zip(shape[-2:], group[-len(shape) :], strict=True)
    return tuple(1 if tile == -1 else -(-size // tile) for size, tile in sides)


class Draws(ExpertDraws):
    """Has a method for each function. `small` calls are quick, and stay exact when spoilt."""

    def __init__(self, dice, framework, *, small=False):
        self.dice, self.framework, self.small = dice, framework, small

    def __call__(self, function):
        return call(function, **getattr(self, function)())

    # Shapes

    def size(self, most):
        """Often 0, 1, or within one of a multiple of a tile."""
        dice = self.dice
        tile = dice.pick(*(tile for tile in (1, 8, 16, 16, 64, 128) if tile <= most))
        near_tile = tile * dice.between(1, most // tile) + dice.pick(0, 0, 0, 1, -1)
        usual = dice.pick(near_tile, near_tile, dice.between(1, most), dice.between(1, 9))
        return dice.pick(0, 1, 1) if dice.chance(0.1) else usual

    def rows(self, most):
        """The axes before the last."""
        stack = [self.size(3) for _ in range(self.dice.pick(0, 0, 0, 1, 1, 2))]
        return () if self.dice.chance(0.07) else (*stack, self.size(most // 2 ** len(stack)))

    def shape(self):
        """Between them, these reach each form of the CUDA row kernel, and the tile kernels."""
        dice = self.dice
        if self.small or dice.chance(0.55):
            return *self.rows(20 if self.small else 280), self.size(300)
        odd = dice.pick(0, 0, 0, 8, 1, 5)
        return dice.pick(
            *[(dice.between(1, 20), 128 * dice.between(8, 64) + odd)] * 4,  # a model's tokens
            *[(dice.between(1, 3), 128 * int(2 ** dice.rng.uniform(6, 11)) - odd)] * 4,  # clusters
            (dice.between(140, 200), 128 * dice.between(31, 40) + odd),  # several chunks a thread
            (dice.between(65_530, 66_000), dice.between(1, 9)),  # more rows than a grid has
        )

    def group(self):
        dice = self.dice
        sides = [dice.pick(-1, 1, 1, 8, 128, dice.between(1, 200), 2**30) for _ in "rc"]
        usual = dice.pick(PER_ROW, PER_ROW, PER_TENSOR, PER_COLUMN, (1, 128), (1, 128), (128, 128))
        return usual if dice.chance(0.65) else tuple(sides)

    def product_sizes(self):
        """The leading axes, N and K. They reach each CUDA kernel, and all but its widest tile."""
        dice = self.dice
        if self.small:
            return self.rows(20), self.size(140), self.size(270)
        if dice.chance(0.8):
            return self.rows(140), self.size(300), self.size(600)
        odd_n, odd_k = dice.pick(0, 0, 8, 1), dice.pick(0, 0, 16, 3)
        if dice.chance(0.7):  # K is split
            n, k = 64 * dice.between(1, 14), 128 * dice.between(8, 24)
            return (dice.between(1, 128),), n + odd_n, k + odd_k
        m = dice.between(600, 2100)  # the chip is full
        return (m,), 8 * dice.between(125, 256) + odd_n, 128 * dice.between(1, 2) + odd_k

    # Arrays

    def dtype(self):
        return self.dice.pick(*data.FLOATS)

    def sprinkle(self, array, values=SPECIALS, chance=0.3):
        """Sets a few elements, or whole rows, to special values."""
        dice = self.dice
        while array.size and array.ndim and dice.chance(chance):
            place = tuple(dice.between(0, size - 1) for size in array.shape)
            array[place[: -1 if dice.chance(0.3) else None]] = dice.pick(*values)
        return array

    def repeat(self, array):
        """At times, repeats one slice with a stride of 0."""
        if not (array.size and array.ndim and self.dice.chance(0.07)):
            return array
        axis = self.dice.between(0, array.ndim - 1)
        return np.broadcast_to(array.take([0], axis), array.shape)

    def floats(self, shape, dtype=None, make=data.floats, specials=SPECIALS):
        array = make(shape, dtype or self.dtype(), self.dice.seed())
        return self.repeat(self.sprinkle(array, specials))

    def any_floats(self, shape):
        """With the ends of the range too, short of the subnormals that may be flushed."""
        dtype = self.dtype()
        ends = (65504, -65504, 6e-8) if dtype == "float16" else (3.3e38, -3.3e38, 1e-30)
        return self.floats(shape, dtype, specials=SPECIALS + ends)

    def codes(self, shape, dtype):
        values = data.operand(shape, dtype, seed=self.dice.seed()).values
        return self.repeat(self.sprinkle(values, (-128, 127) if dtype == "int8" else (np.nan, 0)))

    def scale(self, shape):
        dice = self.dice
        values = dice.rng.uniform(0.002, 0.05, shape) * dice.rng.choice([1, 1, 1, -1], shape)
        scale = np.asarray(values).astype(dice.pick("float32", "float32", self.dtype()))
        return self.sprinkle(scale, chance=0.1)

    def zero_point(self, shape):
        values = np.asarray(self.dice.rng.integers(-140, 140, shape, np.int32))
        return self.sprinkle(values, (2**31 - 1, -(2**31), 2**24 + 1))

    def one(self, make):
        """A number, or an array with one element."""
        array = make(self.dice.pick((), (1,), (1, 1)))
        return array.item() if self.dice.chance(0.4) else array

    def scales(self, shape, group, zero_point=False):
        """`scale`, `zero_point` and `group`, in any of the forms that are accepted."""
        dice, counts = self.dice, counts_of(shape, group)

        def spell(make):
            if dice.chance(0.15):
                return self.one(make)
            if 1 in counts and dice.chance(0.15):
                return make((math.prod(counts),))
            return make((*(dice.pick(size, size, 1) for size in shape[:-2]), *counts))

        scale = spell(self.scale)
        evident = group in (PER_TENSOR, PER_ROW) and np.shape(scale)[-2:] == counts and all(shape)
        return {
            "scale": scale,
            "zero_point": spell(self.zero_point) if zero_point else None,
            "group": None if evident and not zero_point and dice.chance(0.3) else group,
        }

    def quantized(self, shape, dtype, group, zero_point=False):
        scales = self.scales(shape, group, zero_point)
        if scales["group"] is None and len(shape) > 1 and 1 in shape[-2:]:
            scales["group"] = group  # or another, which a product refuses, might be inferred
        return call("Quantized", values=self.codes(shape, dtype), **scales)

    # Quantisers

    def limit(self):
        dice = self.dice
        array = np.full(dice.pick((), (1,)), dice.pick(2.5, 2.5, 0, np.nan, np.inf), self.dtype())
        return dice.pick(None, None, None, 0.3, 4, array)

    def keywords(self, shape, dtype, group):
        asymmetric = dtype == "int8" and self.dice.chance(0.4)
        if self.dice.chance(0.35):
            return self.scales(shape, group, asymmetric)
        limit = None if asymmetric else self.limit()
        keywords = {"group": group, "symmetric": not asymmetric, "amax_limit": limit}
        return keywords | {"power_of_two": dtype == "fp8" and self.dice.chance(0.3)}

    def mode(self, shape):
        dtype = self.dice.pick("int8", "fp8")
        return {"dtype": dtype, **self.keywords(shape, dtype, self.group())}

    def quantize(self):
        shape = self.shape()
        return {"x": self.any_floats(shape), **self.mode(shape)}

    def gate_and_up(self, shape):
        dtype = self.dice.pick("float16", "bfloat16") if self.small else self.dtype()
        return self.sprinkle(data.producer_inputs("silu_mul_quantize", shape, dtype)["x"])

    def silu_mul_quantize(self):
        shape = self.shape()
        x = self.gate_and_up(shape)
        x, up = np.split(x, 2, -1) if self.dice.chance(0.5) else (x, None)
        return {"x": x, "up": up, **self.mode(shape)}

    def rms_norm_quantize(self):
        shape = self.shape()
        x = self.floats(shape, make=data.summable)
        weight = self.floats(shape[-1:], self.dice.pick(x.dtype, x.dtype, self.dtype()))
        return {"x": x, "weight": weight, "eps": self.dice.pick(0, 1e-6, 1), **self.mode(shape)}

    def add_rms_norm_quantize(self):
        arguments = self.rms_norm_quantize()
        x = arguments["x"]
        # A repeated row would break the pattern that keeps the sum of squares exact.
        arguments["x"], arguments["residual"] = (
            self.sprinkle(data.summable(x.shape, x.dtype, self.dice.seed())) for _ in "xr"
        )
        return arguments

    def quantize_weight(self):
        dice = self.dice
        sizes = [self.size(300), self.size(40 if self.small else 300), self.size(3), self.size(3)]
        shape = tuple(dice.shuffled(sizes[: dice.pick(1, 2, 2, 2, 3, 4)]))
        order = [axis - dice.pick(0, len(shape)) for axis in dice.shuffled(range(len(shape)))]
        axes = order[: dice.pick(1, 1, 1, 2)]
        return {
            "kernel": self.any_floats(shape),
            "scheme": dice.pick(*data.SCHEMES),
            "contract_axes": axes[0] if len(axes) == 1 and dice.chance(0.5) else axes,
            "batch_axes": order[len(axes) :][: dice.pick(0, 0, 1, 2)],
        }

    def dequantize(self):
        dtype, shape = self.dice.pick("int8", "fp8"), self.shape()
        q = self.quantized(shape, dtype, self.group(), dtype == "int8" and self.dice.chance(0.5))
        every_code = self.dice.rng.integers(0, 256, shape, np.uint8)
        values = every_code.view(q.arguments["values"].dtype)
        return {"q": q.replace({("values",): values}), "dtype": self.dtype()}

    # Products

    def bias(self, n, *leading):
        shape = (*self.dice.pick((), leading), n)
        return self.floats(shape, make=data.summable) if self.dice.chance(0.6) else None

    def index(self):
        """An index, and the leading axis of the stack that it needs."""
        dice = self.dice
        if dice.chance(0.7):
            return None, ()
        dtype = np.dtype(dice.pick("int32", "int32", "int64", "int8", "uint8", "uint32", "uint64"))
        limits = np.iinfo(dtype)
        value = dice.pick(0, 1, 1, 2, limits.min, limits.max)
        return dice.pick(value, np.array(value, dtype), np.array(value, dtype)), (
            dice.between(1, 3),
        )

    def groups(self, dtype):
        """Of the activations and of the weight."""
        if dtype == "fp8" and self.dice.chance(0.4):
            return (1, 128), (128, 128)
        return tuple(self.dice.pick(PER_ROW, PER_ROW, PER_TENSOR) for _ in "ab")

    def maybe_packed(self, w):
        return call("pack", w=w) if self.dice.chance(0.35) else w

    def product(self):
        """The shape, dtype and group of the activations, the weight, and the other arguments."""
        dice = self.dice
        (rows, n, k), (index, stack) = self.product_sizes(), self.index()
        dtype = dice.pick("int8", "fp8")
        a_group, b_group = self.groups(dtype)
        weight = self.maybe_packed(self.quantized((*stack, n, k), dtype, b_group))
        others = {"bias": self.bias(n), "out_dtype": self.dtype(), "index": index}
        return ((*rows, k), dtype, a_group), weight, others | {"fast_accum": dice.chance(0.3)}

    def scaled_matmul(self):
        (shape, dtype, group), b, others = self.product()
        a = self.quantized(shape, dtype, group, dtype == "int8" and self.dice.chance(0.4))
        return {"a": a, "b": b, **others}

    def float_operands(self, stack=()):
        """Small multiples of powers of two, which TF32 holds too."""
        rows, n, k = self.rows(40), self.size(200), self.size(300)
        x = self.floats((*rows, k), make=data.summable)
        dtype = self.dice.pick(x.dtype, self.dtype())
        return x, self.floats((*stack, n, k), dtype, data.summable)

    def linear(self):
        dice = self.dice
        if dice.chance(0.15):
            index, stack = self.index()
            x, w = self.float_operands(stack)
            others = {"bias": self.bias(w.shape[-2]), "out_dtype": dice.pick(None, self.dtype())}
            return {"x": x, "w": self.maybe_packed(w), "index": index, **others}
        (shape, dtype, group), w, others = self.product()
        others["out_dtype"] = dice.pick(None, others["out_dtype"])
        if dice.chance(0.1):
            return {"x": self.quantized(shape, dtype, group), "w": w, **others}
        if dice.chance(0.35):
            others |= self.keywords(shape, dtype, group) | {"group": group}
        return {"x": self.floats(shape), "w": w, **others}

    def gated_linear(self):
        dice = self.dice
        (rows, h, k), (index, stack) = self.product_sizes(), self.index()
        dtype = dice.pick("int8", "fp8")
        a_group, b_group = self.groups(dtype)

        def weight(n):
            return self.maybe_packed(self.quantized((*stack, n, k), dtype, b_group))

        w, bias = weight(2 * h), self.bias(2 * h)
        if dice.chance(0.5):
            w = call("pair", gate=weight(h), up=weight(h))
            bias = call("pair", gate=self.bias(h), up=self.bias(h))
        x = self.floats((*rows, k))
        if dice.chance(0.4):
            x = self.quantized((*rows, k), dtype, a_group, dtype == "int8" and dice.chance(0.4))
        others = {"activation": dice.pick("silu", "gelu_tanh"), "out_dtype": self.dtype()}
        return {"x": x, "w": w, "bias": bias, "index": index, **others}

    def dot_general(self):
        dice = self.dice
        batch = [self.size(3) for _ in range(dice.pick(0, 0, 1, 2))]
        depths = [self.size(most) for most in (200, 3)[: dice.pick(0, 1, 1, 1, 2)]]
        operands, places = [], []
        for _ in "lr":
            free = [self.size(most) for most in (140, 3)[: dice.pick(0, 1, 1, 2)]]
            sizes = depths + batch + free
            order = dice.shuffled(range(len(sizes)))
            shape = tuple(sizes[axis] for axis in order)
            operands.append(self.floats(shape or (1,)).reshape(shape))
            places.append([order.index(axis) for axis in range(len(depths + batch))])
        cuts = slice(len(depths)), slice(len(depths), None)
        return {
            "lhs": operands[0],
            "rhs": operands[1],
            "dimension_numbers": tuple(tuple(tuple(each[cut]) for each in places) for cut in cuts),
            "preferred_element_type": dice.pick(None, self.dtype()),
            "scheme": dice.pick(*data.SCHEMES),
        }

    # vLLM's functions

    def buffer(self, shape, dtype):
        return np.ones(shape, dtype)

    def output(self, shape, dtype):
        wanted = self.framework == "torch" and self.dice.chance(0.5)
        return self.buffer(shape, dtype) if wanted else None

    def tiles(self, shape):
        """A static scale of `input` as a matrix, and the `group_shape` that it needs."""
        dice, matrix = self.dice, (math.prod(shape[:-1]), shape[-1])
        if dice.chance(0.4):
            return self.scale(dice.pick((), (1,), (1, 1))), None
        if dice.chance(0.5):
            group = self.group()
            return self.scale(counts_of(matrix, group)), group
        counts = [dice.pick(1, size, math.gcd(size, 12)) for size in matrix]
        return self.scale(
            [count if size else 1 for count, size in zip(counts, matrix, strict=True)]
        ), None

    def scaled_fp8_quant(self):
        dice, shape = self.dice, self.shape()
        arguments = {"input": self.any_floats(shape), "output": self.output(shape, FP8)}
        if arguments["output"] is None and len(shape) == 2 and dice.chance(0.4):
            arguments["num_token_padding"] = dice.between(0, shape[0] + 20)
        if dice.chance(0.4):
            scale, group_shape = self.tiles(shape)
            scale = scale.item() if scale.ndim == 0 and dice.chance(0.5) else scale
            return arguments | {"scale": scale, "group_shape": group_shape}
        per_token = dice.chance(0.6)
        limit = self.limit() if per_token else None
        return arguments | {"use_per_token_if_dynamic": per_token, "scale_ub": limit}

    def scaled_int8_quant(self):
        arguments = {"input": self.any_floats(self.shape()), "symmetric": self.dice.chance(0.5)}
        if self.dice.chance(0.5):
            azp = None if arguments["symmetric"] else self.one(self.zero_point)
            arguments |= {"scale": self.one(self.scale), "azp": azp}
        return arguments

    def per_token_group_quant_fp8(self):
        dice = self.dice
        return {
            "x": self.any_floats(self.shape()),
            "group_size": dice.pick(128, 128, 64, dice.between(1, 400)),
            "eps": dice.pick(1e-10, 0, 0.5),
            "dtype": dice.pick(None, "fp8"),
            "column_major_scales": dice.chance(0.5),
            "use_ue8m0": dice.pick(None, False, True),
        }

    def per_token(self, make, rows, group=PER_ROW):
        m = math.prod(rows)
        shape = self.dice.pick((m,), (m, 1), (*rows, 1))
        return self.one(make) if group == PER_TENSOR else make(shape)

    def per_channel(self, n, group):
        shape = self.dice.pick((n,), (n, 1), (1, n))
        return self.one(self.scale) if group == PER_TENSOR else self.scale(shape)

    def cutlass_scaled_mm(self, dtype=None):
        rows, n, k = self.product_sizes()
        dtype = dtype or self.dice.pick("int8", "fp8")
        a_group, b_group = self.groups(dtype)
        if b_group == (128, 128):
            blocks = counts_of((k, n), b_group)
            scale_a, scale_b = self.scale((math.prod(rows), blocks[0])), self.scale(blocks)
        else:
            scale_a, scale_b = (
                self.per_token(self.scale, rows, a_group),
                self.per_channel(n, b_group),
            )
        b = self.codes((n, k), dtype)
        packed = call("pack", w=call("Quantized", values=b, scale=1.0))
        return {
            "a": self.codes((*rows, k), dtype),
            "b": self.dice.pick(b.T, b.T, packed),
            "scale_a": scale_a,
            "scale_b": scale_b,
            "out_dtype": self.dtype(),
            "bias": self.bias(n, 1),
        }

    def triton_scaled_mm(self):
        names = {"a": "input", "b": "weight"}
        return {names.get(name, name): value for name, value in self.cutlass_scaled_mm().items()}

    def cutlass_scaled_mm_azp(self):
        dice, arguments = self.dice, self.cutlass_scaled_mm("int8")
        b = arguments["b"]
        n = b.shape[1] if isinstance(b, np.ndarray) else len(b.leaves()["w", "values"])
        rows = arguments["a"].shape[:-1]
        azp = self.per_token(self.zero_point, rows, dice.pick(PER_ROW, PER_TENSOR))
        sums = dice.rng.integers(-(10**5), 10**5, dice.pick((n,), (1, n)), np.int32)
        return arguments | {"azp_adj": sums, "azp": dice.pick(None, azp, azp)}

    def onednn_scaled_mm(self):
        dice, (rows, n, k) = self.dice, self.product_sizes()
        dynamic, use_azp, out_dtype = dice.chance(0.6), dice.chance(0.5), self.dtype()
        handler = call(
            "create_onednn_scaled_mm",
            weight=self.codes((k, n), "int8"),
            weight_scales=self.per_channel(n, dice.pick(PER_ROW, PER_TENSOR)),
            output_type=out_dtype,
            dynamic_quant=dynamic,
            use_azp=use_azp,
            primitive_cache_size=dice.pick(1, 128),
        )
        groups = [dice.pick(PER_TENSOR, PER_ROW if dynamic else PER_TENSOR) for _ in "sz"]
        return {
            "handler": handler,
            "x": self.codes((*rows, k), "int8"),
            "output": self.output((*rows, n), out_dtype),
            "input_scale": self.per_token(self.scale, rows, groups[0]),
            "input_zp": self.per_token(self.zero_point, rows, groups[1]) if use_azp else None,
            "input_zp_adj": np.zeros((1, n), F32) if use_azp and dice.chance(0.5) else None,
            "bias": self.bias(n, 1),
        }

    def onednn_mm(self):
        x, w = self.float_operands()
        handler = call("create_onednn_mm", weight=w.T, primitive_cache_size=self.dice.pick(1, 128))
        return {"handler": handler, "x": x, "bias": self.bias(len(w), 1)}

    # vLLM's in-place operators

    def in_place(self, dtype):
        shape = self.shape()
        return {"out": self.buffer(shape, dtype), "input": self.any_floats(shape)}

    def token_buffer(self, arguments, dtype):
        return self.per_token(lambda shape: self.buffer(shape, dtype), arguments["out"].shape[:-1])

    def static_scaled_int8_quant(self):
        azp = self.dice.pick(None, self.zero_point((1,)))
        return self.in_place("int8") | {"scale": self.scale((1,)), "azp": azp}

    def dynamic_scaled_int8_quant(self):
        arguments = self.in_place("int8")
        azp = self.dice.pick(None, self.token_buffer(arguments, "int32"))
        return arguments | {"scale": self.token_buffer(arguments, F32), "azp": azp}

    def static_scaled_fp8_quant(self):
        arguments = self.in_place(FP8)
        scale, group_shape = self.tiles(arguments["out"].shape)
        return arguments | {"scale": scale, "group_shape": group_shape}

    def dynamic_scaled_fp8_quant(self):
        return self.in_place(FP8) | {"scale": self.buffer(self.dice.pick((), (1,), (3, 2)), F32)}

    def dynamic_per_token_scaled_fp8_quant(self):
        arguments = self.in_place(FP8)
        limit = self.dice.pick(None, F32([2.5]))
        return arguments | {"scale": self.token_buffer(arguments, F32), "scale_ub": limit}

    def silu_and_mul_quant(self):
        shape = self.shape()
        out = self.buffer(shape, FP8)
        return {"out": out, "input": self.gate_and_up(shape), "scale": self.scale((1,))}
