"""vLLM's in-place operators under `torch.ops.jaxquant`."""

import importlib

import numpy as np
import pytest

from support import data, oracle
from support.checks import assert_same_bits, case
from support.layouts import LAYOUTS, View, view_of
from support.oracle import F32

torch = pytest.importorskip("torch")
importlib.import_module("jaxquant.torch")
ops = torch.ops.jaxquant

pytestmark = pytest.mark.only("torch")

SCALE, AZP, LIMIT = F32([0.06]), np.int32([-7]), F32([3])
# The operator, its rule, and the arguments after `input`; a string names one that it writes.
CALLS = {
    "int8_static": ("static_scaled_int8_quant", data.RULES["int8_static"], [SCALE]),
    "int8_static_azp": (
        "static_scaled_int8_quant",
        data.RULES["int8_static_zero_point"],
        [SCALE, AZP],
    ),
    "int8_dynamic": ("dynamic_scaled_int8_quant", data.RULES["int8_row"], ["scale"]),
    "int8_dynamic_azp": (
        "dynamic_scaled_int8_quant",
        data.RULES["int8_row_zero_point"],
        ["scale", "zero_point"],
    ),
    "fp8_static": ("static_scaled_fp8_quant", data.RULES["fp8_static"], [SCALE]),
    "fp8_tensor": ("dynamic_scaled_fp8_quant", data.RULES["fp8_tensor"], ["scale"]),
    "fp8_token": ("dynamic_per_token_scaled_fp8_quant", data.RULES["fp8_row"], ["scale", None]),
    "fp8_token_bounded": (
        "dynamic_per_token_scaled_fp8_quant",
        {"dtype": "fp8", "amax_limit": 3},
        ["scale", LIMIT],
    ),
    "silu": ("silu_and_mul_quant", data.RULES["fp8_static"], [SCALE]),
}


def prepare(on, call, shape):
    """The operator, its arguments, and the expected value of each that it writes, by position."""
    name, mode, rest = CALLS[call]
    x = data.floats((*shape[:-1], 2 * shape[-1]) if call == "silu" else shape)
    q = oracle.quantize(oracle.silu_mul(x) if call == "silu" else x, **mode)
    expected = {0: q.values} | {
        i: getattr(q, v) for i, v in enumerate(rest, 2) if isinstance(v, str)
    }
    arguments = [
        np.zeros_like(expected[i]) if i in expected else v for i, v in enumerate([0, x, *rest])
    ]
    return getattr(ops, name), on.put(arguments), expected


def run_and_check(on, operator, arguments, expected):
    assert operator(*arguments) is None
    for position, array in expected.items():
        assert_same_bits(on.get(arguments[position]), array, f"argument {position}")


@pytest.mark.parametrize("call", CALLS)
def test_results(on, call):
    for shape in ((7, 264), (83, 67), (2, 3, 40), (17,), (0, 16), (3, 0)):
        with case(shape):
            run_and_check(on, *prepare(on, call, shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", CALLS)
def test_views_as_input_and_out(on, call, layout):
    for shape in ((19, 272), (5, 1027), (2, 16400)):
        for strided_input in (False, True):
            operator, arguments, expected = prepare(on, call, shape)
            views = {i: View(on, layout, x.shape, x.dtype.name) for i, x in expected.items()}
            for position, view in views.items():
                arguments[position] = view.tensor
            if strided_input:
                arguments[1] = view_of(on, layout, on.get(arguments[1]))
            with case((shape, strided_input)):
                run_and_check(on, operator, arguments, expected)
                assert all(view.surroundings_are_intact() for view in views.values())


def test_out_with_uneven_rows(on):
    operator, arguments, expected = prepare(on, "int8_dynamic", (3, 4, 40))
    buffer = on.put(np.full((3, 6, 40), 85, np.int8))
    run_and_check(on, operator, [buffer[:, 1:5], *arguments[1:]], expected)
    assert (on.get(buffer)[:, [0, 5]] == 85).all()


@pytest.mark.parametrize("call", ["int8_static", "int8_dynamic_azp"])
def test_out_keeps_the_leading_axes_of_an_input_that_was_flattened(on, call):
    operator, (out, x, *rest), expected = prepare(on, call, (2, 3, 40))
    run_and_check(on, operator, [out, x.view(6, 40), *rest], expected)


@pytest.mark.parametrize("call", ["fp8_static", "fp8_tensor", "fp8_token"])
def test_rows_of_padding_are_left_alone(on, call):
    operator, arguments, expected = prepare(on, call, (3, 40))
    for position in expected if call == "fp8_token" else [0]:
        exact = expected[position]
        padded = np.ones((17, exact.shape[1]), exact.dtype)
        arguments[position] = on.put(padded.copy())
        expected[position] = np.vstack([exact, padded[3:]])
    run_and_check(on, operator, arguments, expected)


def test_dynamic_scale_goes_into_the_first_element_of_a_larger_buffer(on):
    operator, (out, x, _), expected = prepare(on, "fp8_tensor", (7, 40))
    scale = on.put(np.full((7, 1), 1e9, F32))
    run_and_check(on, operator, [out, x, scale], {0: expected[0]})
    assert on.get(scale).ravel().tolist() == [expected[2].item()] + [1e9] * 6


@pytest.mark.parametrize(
    ("scale_shape", "group_shape", "group"),
    [
        ((2, 4), None, (4, 16)),
        ((64,), [-1, 1], (-1, 1)),
        ((8,), [1, -1], (1, -1)),
        ((3, 2), [3, 48], (3, 48)),
    ],
    ids=str,
)
def test_static_fp8_groups(on, scale_shape, group_shape, group):
    x = data.floats((8, 64))
    mode = data.static_modes(x.shape, group)[2]
    q = oracle.quantize(x, **mode)
    arguments = on.put([np.zeros_like(q.values), x, mode["scale"].reshape(scale_shape)])
    run_and_check(on, ops.static_scaled_fp8_quant, [*arguments, group_shape], {0: q.values})


@pytest.mark.parametrize("call", CALLS)
def test_opcheck(on, call, monkeypatch):
    allclose = torch.allclose  # which opcheck uses, and which cannot take fp8
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, *args, **kw: allclose(a.float(), b.float(), *args, **kw)
    )
    operator, arguments, _ = prepare(on, call, (7, 40))
    report = torch.library.opcheck(operator.default, arguments)
    assert list(report.values()) == ["SUCCESS"] * 4


def test_writing_counts_as_a_change_for_autograd(on):
    operator, arguments, _ = prepare(on, "int8_dynamic", (4, 16))
    saved = arguments[2] * torch.ones((), device=on.device, requires_grad=True)
    operator(*arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_inference_mode(on):
    with torch.inference_mode():
        run_and_check(on, *prepare(on, "int8_dynamic_azp", (4, 16)))


@pytest.mark.parametrize("strides", [(0, 1), (8, 1), (2, 3)], ids=str)
def test_out_that_overlaps_itself(on, strides):
    operator, (out, *rest), _ = prepare(on, "int8_static", (4, 16))
    with pytest.raises(ValueError, match="out overlaps itself"):
        operator(out.as_strided((4, 16), strides), *rest)


def test_out_that_overlaps_another_argument(on):
    operator, (out, x, scale), _ = prepare(on, "int8_dynamic", (4, 16))
    with pytest.raises(ValueError, match="out overlaps input"):
        operator(x.view(torch.int8)[:, 16:], x, scale)
    with pytest.raises(ValueError, match="scale overlaps input"):
        operator(out, x, x.view(torch.float32)[:, :1])
    with pytest.raises(ValueError, match="out overlaps scale"):
        operator(out, x, out.view(torch.float32)[:, :1])
    with pytest.raises(ValueError, match="out overlaps scale"):
        ops.static_scaled_int8_quant(out, x, out.view(torch.float32)[3, 3])


def test_views_that_interleave_do_not_overlap(on):
    operator, (_, x, _), expected = prepare(on, "int8_dynamic", (4, 16))
    rows = torch.zeros((4, 52), dtype=torch.int8, device=on.device)
    shared_x = rows[:, :32].view(x.dtype).copy_(x)
    run_and_check(
        on, operator, [rows[:, 32:48], shared_x, rows[:, 48:].view(torch.float32)], expected
    )

    operator, (out, *rest), expected = prepare(on, "int8_static", (3, 2))
    run_and_check(on, operator, [out.new_zeros(8).as_strided((3, 2), (2, 3)), *rest], expected)


@pytest.mark.parametrize(
    ("call", "position", "spoil", "error", "message"),
    [
        ("int8_static", 0, lambda t: t[:3], ValueError, r"out must have shape \(4, 16\)"),
        ("silu", 0, lambda t: t[:, :8], ValueError, r"out must have shape \(4, 16\)"),
        ("fp8_static", 0, lambda t: t.view(torch.int8), TypeError, "out must be float8_e4m3fn"),
        ("int8_static", 1, lambda t: t.double(), TypeError, "input must be .* got float64"),
        ("int8_static", 2, lambda t: t.repeat(4), ValueError, r"scale has shape \(4,\)"),
        ("int8_static", 2, lambda t: t.double(), TypeError, "scale must be .* got float64"),
        ("int8_static_azp", 3, lambda t: t.long(), TypeError, "azp must be int32"),
        ("int8_dynamic", 2, lambda t: t[:3], ValueError, "scale must have an element for each"),
        ("int8_dynamic", 2, lambda t: t.half(), TypeError, "scale must be float32"),
        ("int8_dynamic_azp", 3, lambda t: t[:1], ValueError, "azp must have an element for each"),
        ("fp8_tensor", 2, lambda t: t[:0], ValueError, "scale must have an element"),
        ("fp8_token_bounded", 3, lambda t: t.repeat(2), ValueError, "scale_ub must have one"),
        ("int8_static", 2, lambda t: t.to("meta"), ValueError, "scale is on device meta"),
        ("int8_dynamic", 0, lambda t: t.to("meta"), ValueError, "out is on device meta"),
    ],
)
def test_bad_argument(on, call, position, spoil, error, message):
    operator, arguments, _ = prepare(on, call, (4, 16))
    arguments[position] = spoil(arguments[position])
    with pytest.raises(error, match=message):
        operator(*arguments)
