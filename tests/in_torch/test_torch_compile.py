"""`torch.compile`, `torch.export`, fake tensors and `opcheck`."""

import pytest

import jaxquant as jq

from support import data, model
from support.checks import assert_same_bits, case, relative_error
from support.processes import run_python

torch = pytest.importorskip("torch")
trees = pytest.importorskip("torch.utils._pytree")

pytestmark = pytest.mark.only("torch")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_all_same(on, got, expected):
    for tensor, wanted in zip(trees.tree_leaves(got), trees.tree_leaves(expected), strict=True):
        assert_same_bits(on.get(tensor), on.get(wanted))


@pytest.mark.slow
def test_every_operation_with_dynamic_shapes_and_one_compilation(on):
    compiled = torch.compile(model.run, fullgraph=True, dynamic=True)
    for seed, rows in enumerate((5, 70, 200)):
        inputs = on.put(model.inputs(seed, rows))
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_all_same(on, compiled(**inputs), model.run(**inputs))


def other_functions(x, q, packed, stack):
    ops = jq.vllm_ops
    codes, scale = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    int8, int8_scale, azp = ops.scaled_int8_quant(x, symmetric=False)
    sums = q.values.sum(1, dtype=torch.int32)
    return [
        jq.quantize(x, torch.int8, scale=0.05, zero_point=3, group=(2, 16)),
        jq.rms_norm_quantize(x, x[0], "fp8", group=(1, 16), amax_limit=2.5),
        jq.dequantize(jq.Quantized(q.values, 0.5), torch.float16),
        jq.linear(x, packed, symmetric=False),
        jq.linear(q, packed, out_dtype="float32"),
        jq.linear(x, stack, index=1),
        jq.linear(x, x),
        jq.pack(q),
        ops.scaled_fp8_quant(x, num_token_padding=9),
        ops.scaled_fp8_quant(x, scale[0]),
        ops.per_token_group_quant_fp8(x, 8),
        ops.triton_scaled_mm(codes, codes.T, scale, scale, torch.float32),
        ops.cutlass_scaled_mm_azp(int8, q.values.T, int8_scale, q.scale, x.dtype, sums, azp),
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_functions_and_containers_in_and_out(on, dynamic):
    x, q = on.put((data.floats((6, 40)), data.operand((8, 40), "int8")))
    arguments = x, q, jq.pack(q), on.put(data.operand((3, 8, 40), "fp8"))
    compiled = torch.compile(other_functions, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    got, expected = compiled(*arguments), other_functions(*arguments)
    assert trees.tree_structure(got) == trees.tree_structure(expected)
    assert_all_same(on, got, expected)


def test_results_written_into_given_tensors(on):
    import jaxquant.torch  # noqa: F401

    def function(x, out, scale, codes):
        torch.ops.jaxquant.dynamic_scaled_int8_quant(out, x, scale)
        return jq.vllm_ops.scaled_fp8_quant(x, output=codes, use_per_token_if_dynamic=True)

    x = on.put(data.floats((6, 40)))
    int8, fp8 = jq.quantize(x, "int8"), jq.quantize(x, "fp8")
    buffers = [torch.empty_like(t) for t in (int8.values, int8.scale, fp8.values)]
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(x, *buffers)
    assert_all_same(on, [buffers, got], [int8, fp8.values, fp8])


FIRST_USE = """
import torch, jaxquant as jq

def layer(x):
    return jq.linear(x, jq.quantize_weight(x, "int8", contract_axes=1))

x = torch.ones(2, 16)
print(torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x)))
"""


def test_first_call_of_a_process_is_compiled():
    assert run_python(FIRST_USE) == "True"


@pytest.mark.only("cuda")
def test_reduce_overhead(on):
    compiled = torch.compile(model.run, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters
    counters.clear()
    for seed in range(4):  # a warm-up, the recording, and replays
        inputs = on.put(model.inputs(seed))
        assert_all_same(on, compiled(**inputs), model.run(**inputs))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(("scheme", "packed"), [("int8", True), ("fp8-block", False)])
def test_gradients_are_the_eager_ones_and_save_no_widened_weight(on, scheme, packed):
    w = jq.quantize_weight(on.put(data.floats((130, 200))), scheme, contract_axes=1)
    w = jq.pack(w) if packed else w
    x, bias = (on.put(data.floats(s, "float32")).requires_grad_() for s in ((2, 3, 200), (130,)))

    def loss(x, bias):
        return jq.linear(x, w, bias).square().sum()

    saved = []
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = compiled(x, bias)
    assert {t.dtype for t in saved if t.numel() >= 130 * 200} == {w.dtype}
    got, expected = (torch.autograd.grad(each, (x, bias)) for each in (out, loss(x, bias)))
    for gradient, wanted in zip(on.get(got), on.get(expected), strict=True):
        assert relative_error(gradient, wanted) < 1e-6


@pytest.mark.parametrize("as_pair", [False, True])
def test_gradients_of_a_gated_layer_are_the_eager_ones(on, as_pair):
    w = on.put(data.operand((24, 40), "int8"))
    x, bias = (on.put(data.floats(s, "float32")).requires_grad_() for s in ((2, 3, 40), (24,)))

    def loss(x, bias):
        arguments = ((w, w), (None, bias)) if as_pair else (w, bias)
        return jq.gated_linear(x, *arguments, activation="gelu_tanh").square().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    got, expected = (torch.autograd.grad(each(x, bias), (x, bias)) for each in (compiled, loss))
    for gradient, wanted in zip(on.get(got), on.get(expected), strict=True):
        assert relative_error(gradient, wanted) < 1e-6


def test_refused_gradient_fails_in_backward_and_not_before(on):
    x = on.put(data.floats((2, 8))).requires_grad_()
    function = torch.compile(
        lambda x: jq.dequantize(jq.quantize(x, "fp8")), fullgraph=True, backend="aot_eager"
    )
    out = function(x)
    with pytest.raises(TypeError, match="no gradient"):
        out.sum().backward()


def test_export_with_a_dynamic_batch(on):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return jq.linear(x, w)

    w, x = on.put((data.operand((8, 32), "int8"), data.floats((9, 32))))
    shapes = ({0: torch.export.Dim("batch", max=4096)},)
    program = torch.export.export(Layer(), (x[:4],), dynamic_shapes=shapes)
    assert_all_same(on, program.module()(x), jq.linear(x, w))


def test_fake_tensors_and_inference_mode(on):
    from torch._subclasses import FakeTensorMode

    inputs = on.put(model.inputs())
    real = model.run(**inputs)
    with FakeTensorMode() as mode:
        fake = model.run(**trees.tree_map(mode.from_tensor, inputs))
    assert [(t.shape, t.dtype, t.device) for t in fake] == [
        (t.shape, t.dtype, t.device) for t in real
    ]
    with torch.inference_mode():
        assert_all_same(on, model.run(**on.put(model.inputs())), real)


def test_opcheck_on_every_operator(on, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    from jaxquant._torch.operators import OPERATORS

    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls[operator] = args
            return operator(*args, **(kwargs or {}))

    inputs = on.put(model.inputs())
    with Record():
        model.run(**inputs)
        model.train(inputs["kernel"].clone().requires_grad_(), inputs["stack"]).backward()
    calls[OPERATORS["transpose"]] = (inputs["stack"].values[0],)  # only kernels transpose

    allclose = torch.allclose  # which opcheck calls, and which cannot take fp8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.double(), b.double(), **k))
    for operator in OPERATORS.values():
        with case(operator):
            assert set(torch.library.opcheck(operator, calls[operator]).values()) == {"SUCCESS"}


def test_a_weight_can_be_an_argument_of_a_stored_program(on, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return jq.linear(x, w)

    x, w = on.put((data.floats((3, 32)), data.operand((8, 32), "int8")))
    torch.export.save(torch.export.export(Layer(), (x, w)), tmp_path / "layer.pt2")
    assert_all_same(on, torch.export.load(tmp_path / "layer.pt2").module()(x, w), jq.linear(x, w))


def test_a_new_amax_limit_compiles_nothing(on):
    def scale(x, limit):
        return jq.quantize(x, "int8", amax_limit=limit).scale

    x = on.put(data.floats((3, 24)))
    compiled = torch.compile(scale, fullgraph=True, backend="aot_eager")
    for limit in (0.1, 0.2):  # the second value makes it a variable
        compiled(x, limit)
    with torch.compiler.set_stance("fail_on_recompile"):
        for limit in (0.3, 0.7):
            assert torch.equal(compiled(x, limit), scale(x, limit))
