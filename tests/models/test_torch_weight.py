"""A quantised layer's `weight`: reading gives the dequantised values, and no write is lost."""

import copy
import io
import pickle

import numpy as np  # noqa: F401 (this and its like are for the statements below)
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402, F401
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import jaxquant as jq  # noqa: E402
from jaxquant import vllm_ops  # noqa: E402, F401
from jaxquant.torch import QuantizedLinear, quantize_model  # noqa: E402

pytestmark = pytest.mark.only("torch")
N, K = 136, 160
MODES = (torch.enable_grad, torch.no_grad, torch.inference_mode)


def make(device="cpu", scheme="int8", dtype=torch.float32):
    """A quantised layer, and a frozen float layer with its dequantised weight."""
    torch.manual_seed(0)
    layer = QuantizedLinear(K, N, device=device, dtype=dtype, scheme=scheme)
    twin = nn.Linear(K, N, device=device, dtype=dtype).requires_grad_(False)
    twin.weight.copy_(jq.dequantize(layer.quantized_weight, dtype))
    return layer, twin


def assert_holds(layer, floats):
    expected = jq.quantize_weight(floats.detach(), layer.scheme, contract_axes=1)
    assert torch.equal(layer.weight_codes.view(torch.int8), expected.values.view(torch.int8))
    assert torch.equal(layer.weight_scale, expected.scale)
    x = floats.new_ones(2, floats.shape[1])
    assert torch.equal(layer(x), jq.linear(x, expected, layer.bias))


WRITES = [
    "m.weight.add_(d)",
    "m.weight += d",
    "m.weight.data += d",
    "m.weight.data = d",
    "m.weight.data = d.T.contiguous().T",
    "m.weight.data = m.weight.data * 2",
    "m.weight.data.copy_(d)",
    "m.weight.detach().zero_()",
    "m.weight[0] = 3",
    "m.weight[2:9, ::2] += 1",
    "m.weight.data[[1, 5]] = d[:2]",
    "m.weight[d > 0] = 0",
    "m.weight.T.mul_(d.T)",
    "m.weight.view(-1)[7].fill_(2)",
    "m.weight.reshape(8, -1, 4).permute(2, 0, 1)[1].neg_()",
    "m.weight.chunk(2)[1].zero_()",
    "m.weight.diagonal().add_(1)",
    "m.weight.to(d.dtype).contiguous().clamp_(-0.01, 0.01)",
    "m.weight.view(torch.int8)[3].zero_()",
    "m.weight[0] = m.weight[1]",
    "m.weight.addmm_(d[:, :4], d[:4])",
    "m.weight.index_fill_(1, torch.tensor([3], device=d.device), 1)",
    "torch.add(d, m.weight, out=m.weight)",
    "torch.sum(d, 0, out=m.weight[4])",
    "torch._foreach_add_([m.weight[:4], m.weight[4:]], 1)",
    "nn.functional.relu(m.weight, inplace=True)",
    "nn.functional.dropout(m.weight, inplace=True)",
    "nn.init.xavier_uniform_(m.weight)",
    "nn.init.trunc_normal_(m.weight, std=0.02)",
    "nn.init.eye_(m.weight)",
    "nn.init.sparse_(m.weight, 0.5)",
    "m.reset_parameters()",
    "m.load_state_dict({'weight': d.double(), 'bias': m.bias})",
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_gives_what_it_gives_in_floats_quantised(on, write):
    schemes = ("int8", torch.float32), ("fp8", torch.bfloat16), ("fp8-block", torch.float32)
    for mode, (scheme, dtype) in zip(MODES, schemes, strict=True):
        layer, twin = make(on.device, scheme, dtype)
        d = torch.randn_like(twin.weight)
        for m in (layer, twin):
            torch.manual_seed(1)
            with mode():
                exec(write, globals(), {"m": m, "d": d.clone()})
        with torch.no_grad():
            assert_holds(layer, twin.weight)
        assert list(layer.state_dict()) == ["bias", "weight_codes", "weight_scale"]


REFUSED = [
    "m.weight = torch.ones(N, K)",
    "m.weight = nn.Parameter(torch.ones(N, K))",
    "m.weight.data = torch.ones(3, K)",
    "m.weight.data = torch.ones(N, K, dtype=torch.int32)",
    "m.weight[0].data = torch.ones(K)",
    "m.weight.t_()",
    "m.weight.resize_(3, K)",
    "m.weight.set_(torch.ones(N, K))",
    "torch.ones(N + 1, K, out=m.weight)",
    "m.weight.numpy()[0] = 1",
    "np.asarray(m.weight)[0] = 1",
    "torch.from_dlpack(m.weight).zero_()",
    "m.weight.apply_(abs)",
    "m.weight.map_(torch.ones(N, K), max)",
    "m.weight.add_(torch.ones(3))",
    "torch.utils.swap_tensors(m.weight, torch.ones(N, K))",
    "m.register_parameter('weight', nn.Parameter(torch.ones(N, K)))",
    "m.register_buffer('weight', torch.ones(N, K))",
    "m.load_state_dict({'weight': torch.ones(3, K)}, strict=False)",
    "del m.weight",
    "prune.l1_unstructured(m, 'weight', 0.5)",
    "parametrize.register_parametrization(m, 'weight', nn.Tanh())",
    "parametrizations.weight_norm(m)",
    "nn.utils.spectral_norm(m)",
    "torch.func.functional_call(m, {'weight': torch.ones(N, K)}, torch.ones(K))",
    "w = m.weight; m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True); w.zero_()",
]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("write", REFUSED)
def test_any_other_write_raises_and_changes_nothing(write):
    layer, twin = make()
    errors = AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError
    with pytest.raises(errors):
        exec(write, globals(), {"m": layer})
    assert torch.equal(layer.weight, twin.weight)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def with_data(data):
    parameter = nn.Parameter(torch.ones(1, device=data.device))
    parameter.data = data
    return parameter + 0


READS = [
    "w.T[3:, 1].clone()",
    "w.half()",
    "nn.functional.linear(w, w)",
    "torch.cat([w, w.data])",
    "torch.tensor(w.tolist())",
    "torch.tensor(np.asarray(w.cpu()))",
    "copy.deepcopy(w)",
    "pickle.loads(pickle.dumps(w))",
    "saved(w[2:])",
    "with_data(w)",
    "with_data(w.data[3:])",
    "jq.linear(w[:3], w)",
    "jq.quantize_weight(w, 'int8', contract_axes=0).values",
    "vllm_ops.scaled_int8_quant(w)[0]",
]


@pytest.mark.parametrize("read", READS)
def test_reading_gives_plain_dequantised_values(on, read):
    layer, twin = make(on.device)
    for mode in MODES:
        with mode():
            got, expected = (eval(read, globals(), {"w": m.weight.data}) for m in (layer, twin))
        assert type(got) is torch.Tensor
        assert torch.equal(got, expected)


def test_safetensors_saves_the_dequantised_values():
    files = pytest.importorskip("safetensors.torch")
    layer, twin = make()
    assert torch.equal(files.load(files.save({"w": layer.weight}))["w"], twin.weight)


def test_a_parameter_made_of_it_is_a_float_copy():
    layer, twin = make()
    other = nn.Linear(K, N)
    other.weight = nn.Parameter(layer.weight)
    assert type(other.weight) is nn.Parameter
    other(torch.ones(K)).sum().backward()
    assert torch.equal(other.double().weight, twin.weight.double())
    assert other.weight.grad.eq(1).all()


def test_asking_about_it_runs_no_operator():
    class Nothing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, *_):
            raise AssertionError(operator)

    layer, _ = make(dtype=torch.bfloat16)
    with Nothing():
        w = layer.weight
        assert (w.dtype, w.shape, w.size(1), w.device.type) == (torch.bfloat16, (N, K), K, "cpu")
    assert isinstance(w, torch.Tensor)


def test_a_held_view_and_a_tied_layer_see_a_write():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    quantize_model(model, "fp8")
    other, weight = copy.deepcopy(model), model[1].weight
    row = weight[2]
    weight.fill_(1)
    model[0].weight.zero_()
    assert not row.any()
    assert weight.add_(2).eq(2).all()
    assert other[0].weight.ne(2).all()


@pytest.mark.filterwarnings("error")
def test_a_change_that_is_rounded_away_gives_a_warning(on):
    layer, twin = make(on.device)
    change = torch.randn_like(twin.weight) * twin.weight.std()
    layer.weight.data += change / 10
    layer.weight.mul_(1)
    nn.init.trunc_normal_(layer.weight, std=0.05)
    with pytest.warns(UserWarning, match="too small for int8, and was rounded away"):
        layer.weight.data += change / 1e4


def test_a_write_before_backward_is_noticed():
    layer, _ = make()
    out = layer(torch.ones(K, requires_grad=True))
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


class Reads(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        weight = self.layer.weight
        return self.layer(x.to(weight.dtype)) + x @ weight.T + weight.detach()[:, 0]


class Writes(Reads):
    def forward(self, x):
        self.layer.weight[1].fill_(0.5)
        return self.layer(x)


def compiled(model, x):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def exported(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    return torch.export.load(file).module()


def exported_strictly(model, x):
    return torch.export.export(model, (x,), strict=True).module()


@pytest.mark.parametrize("trace", [compiled, exported, exported_strictly])
def test_traced_code_reads_it(on, trace):
    model, x = Reads(make(on.device)[0]), torch.randn(3, K, device=on.device)
    traced = trace(model, x)
    traced(x)
    for scale in {model.layer.weight_scale, traced.layer.weight_scale}:  # which is no constant
        scale.mul_(2)
    assert torch.equal(traced(x), model(x))


def test_it_crosses_graph_breaks_and_frames_that_are_not_compiled():
    (layer, twin), x = make(), torch.randn(3, K)

    @torch.compiler.disable(recursive=False)
    def uncompiled(m):
        m.weight.data = m.weight * 2
        m.weight[0].zero_()

    def run(m):
        weight = m.weight
        uncompiled(m)
        return x @ weight.T

    got = torch.compile(run, backend="aot_eager")(layer)
    assert torch.allclose(got, run(twin), atol=1e-5)


def test_a_write_takes_effect_when_compiled_and_raises_when_exported(on):
    model, x = Writes(make(on.device)[0]), torch.randn(3, K, device=on.device)
    for trace in (exported, exported_strictly):
        with pytest.raises(RuntimeError, match="cannot write"):
            trace(model, x)
    twin = copy.deepcopy(model)
    assert torch.equal(compiled(model, x)(x), twin(x))
    assert torch.equal(model.layer.weight, twin.layer.weight)


class Merges(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2

    def merge(self):
        self.weight.data += 1

    def grow(self):
        self.weight = nn.Parameter(torch.cat([self.weight, self.weight]))
        self.bias = None


def test_a_subclass_may_write_to_its_weight_or_replace_it():
    layer = Merges(8, 4)
    assert quantize_model(layer, "int8").converted == ("",)
    merged = layer.weight + 1
    layer.merge()
    assert torch.allclose(layer.weight, merged, atol=0.01)
    merged = layer.weight.clone()
    layer.grow()
    assert type(layer) is Merges
    assert torch.allclose(layer(torch.ones(8)), 2 * merged.sum(1).repeat(2))


def test_a_state_in_which_a_subclass_was_left_in_float_loads_exactly():
    then, now = (nn.Sequential(nn.Linear(8, 8), Merges(8, 8)) for _ in range(2))
    quantize_model(then, "int8", skip="1")
    quantize_model(now, "int8")
    now = pickle.loads(pickle.dumps(now))
    now.load_state_dict(then.state_dict())
    assert list(now.state_dict()) == list(then.state_dict())
    assert torch.equal(now(torch.ones(8)), then(torch.ones(8)))
