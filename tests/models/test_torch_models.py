"""`jaxquant.torch.quantize_model`, and the layer that it makes."""

import copy
import io

import pytest

from support import oracle
from support.checks import assert_same_bits, relative_error

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import jaxquant as jq  # noqa: E402
from jaxquant.torch import QuantizedLinear, quantize_model  # noqa: E402

pytestmark = pytest.mark.only("torch")
SCHEMES = ("int8", "fp8", "fp8-block")


class Adapted(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.low_rank = nn.Parameter(torch.randn(width, 2) / 10)

    def forward(self, x):
        return super().forward(x) + x @ self.low_rank @ self.low_rank.T


class Doubled(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, 2 * self.weight)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(160, 136), nn.ReLU(), Adapted(136), nn.Linear(136, 8, False))


def quantized_mlp(scheme, seed=0):
    model = mlp(seed)
    quantize_model(model, scheme)
    return model


def inputs():
    return torch.randn(2, 3, 160, generator=torch.Generator().manual_seed(9))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_state_dict_has_the_layout_that_it_always_has(on, scheme):
    model, x = mlp().to(on.device), inputs().to(on.device)
    floats, exact = on.get(model[0].weight), on.get(model(x))
    report = quantize_model(model, scheme)
    assert (report.converted, report.left) == (("0", "2", "3"), {})
    assert report.bytes_before == 4 * 136 * (160 + 136 + 8)
    assert report.bytes_after == sum(buffer.nbytes for buffer in model.buffers())
    assert 0 < relative_error(on.get(model(x)), exact) < 0.08

    state = model[0].state_dict()
    assert list(state) == ["bias", "weight_codes", "weight_scale"]
    expected = oracle.quantize_weight(floats, scheme)
    assert_same_bits(on.get(state["weight_codes"]), expected.values)
    assert_same_bits(on.get(state["weight_scale"]), expected.scale)
    assert_same_bits(on.get(model[0].weight), oracle.dequantize(expected))
    assert torch.equal(model[0](x), jq.linear(x, on.put(expected), state["bias"]))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_saves_restores_and_copies(scheme):
    model, file = quantized_mlp(scheme), io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other = quantized_mlp(scheme, seed=1)
    other.load_state_dict(state)
    with torch.device("meta"):
        empty = quantized_mlp(scheme)
    empty.load_state_dict(state, assign=True)
    torch.save(model, file := io.BytesIO())
    assert b"_layers" not in file.getvalue()
    whole = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for restored in (other, empty, whole, copy.deepcopy(model)):
        assert torch.equal(restored(inputs()), model(inputs()))


@pytest.mark.parametrize(("saved", "loaded"), [("fp8", "int8"), ("fp8-block", "fp8")])
def test_the_state_of_another_scheme_is_refused(saved, loaded):
    model = quantized_mlp(loaded)
    with pytest.raises(RuntimeError, match=f"but a layer in {loaded} of this size holds"):
        model.load_state_dict(quantized_mlp(saved, seed=1).state_dict(), strict=False)
    assert torch.equal(model[0](inputs()), quantized_mlp(loaded)[0](inputs()))


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_moving_and_casting_leave_the_codes_alone(on, scheme):
    model = quantized_mlp(scheme)
    exact = model(inputs()).detach().numpy()
    stored = [buffer.clone() for buffer in model.buffers()]
    model.half().type(torch.float32).to(on.device, torch.bfloat16)
    for buffer, before in zip(model.buffers(), stored, strict=True):
        assert_same_bits(on.get(buffer), on.get(before.to(on.device)))
    assert model[0].weight.dtype == model[0].bias.dtype == torch.bfloat16
    out = on.get(model(inputs().to(on.device, torch.bfloat16)))
    assert relative_error(out.astype("float32"), exact) < 0.06


def test_autocast_chooses_the_output_dtype(on):
    layer = QuantizedLinear(160, 8, device=on.device, scheme="int8")
    with torch.autocast(on.device.type, torch.bfloat16):
        assert layer(inputs().to(on.device)).dtype == torch.bfloat16


def test_an_adapter_trains_and_the_codes_are_no_parameters(on):
    model, x = quantized_mlp("int8").to(on.device), inputs().to(on.device)
    assert isinstance(model[2], Adapted)
    assert isinstance(model[2], QuantizedLinear)
    assert [name for name, _ in model.named_parameters()] == ["0.bias", "2.bias", "2.low_rank"]
    reference = mlp().to(on.device)
    for each in (model, reference):
        each(x).square().sum().backward()
    for name, parameter in model.named_parameters():
        expected = reference.get_parameter(name).grad
        assert relative_error(on.get(parameter.grad), on.get(expected)) < 0.15


def test_a_model_compiles_whole(on):
    model, x = quantized_mlp("fp8").to(on.device), inputs().to(on.device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), model(x))


def test_what_cannot_be_converted_is_left_with_its_reason():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(8, 8),
            "attention": nn.MultiheadAttention(8, 2),
            "own": Doubled(8, 8),
            "wide": nn.Linear(8, 8, dtype=torch.float64),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            "lazy": nn.LazyLinear(8),
            "blocks": nn.ModuleList(nn.Sequential(nn.Linear(8, 8)) for _ in range(3)),
            **{name: nn.Linear(8, 8) for name in ("head", "first", "twin", "mate")},
        }
    )
    model.head.weight = model.embedding.weight
    model.twin.weight = model.first.weight
    model.mate.weight = model.blocks[0][0].weight
    model.alias = model.first
    report = quantize_model(model, "int8", skip="blocks.[01]")
    assert report.converted == ("blocks.2.0", "first", "twin", "alias")
    assert model.twin.weight_codes is model.first.weight_codes
    assert model.head.weight is model.embedding.weight
    for line in (
        "head: its weight is tied to embedding",
        "mate: its weight is tied to blocks.0.0",
        "blocks.*.* (2 layers): it matches skip",
        "embedding: torch.nn.modules.sparse.Embedding is not a Linear",
        "attention.out_proj: MultiheadAttention reads",
        "own: it has its own forward",
        "wide: its weight is float64",
        "normed: its weight is computed",
        "lazy: its weight is a UninitializedParameter",
    ):
        assert f"\n  {line}" in str(report)
    assert quantize_model(model, "fp8").left["first"] == "it is already quantised"


def test_bad_arguments_change_nothing():
    model = mlp()
    with pytest.raises(ValueError, match="scheme must be"):
        quantize_model(model, "int4")
    with pytest.raises(ValueError, match="'lm_haed', which matches no path"):
        quantize_model(model, "int8", skip=["0", "lm_haed"])
    with pytest.raises(TypeError, match="glob patterns"):
        quantize_model(model, "int8", skip=[model[0]])
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        quantize_model(model.state_dict(), "int8")
    assert not list(model.buffers())


def test_torchs_encoder_does_not_slip_back_into_floats():
    layer = nn.TransformerEncoderLayer(160, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    quantize_model(model, "fp8")
    padding = torch.tensor([[False, False, True]] * 2)
    with torch.no_grad():
        inference = model(inputs(), src_key_padding_mask=padding)
    assert torch.allclose(inference, model(inputs(), src_key_padding_mask=padding), atol=1e-4)


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_a_transformers_model_still_generates(on, scheme, tmp_path):
    transformers = pytest.importorskip("transformers")
    from support.checkpoints import TOKENS, group, tiny_llama

    tiny = tiny_llama()
    model = transformers.LlamaForCausalLM.from_pretrained(tiny.save(tmp_path)).to(on.device)
    report = quantize_model(model, scheme)
    assert len(report.converted) == 14
    assert report.left["lm_head"] == "its weight is tied to model.embed_tokens"
    prompt = torch.tensor(TOKENS, device=on.device)
    out = model.generate(
        prompt, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tiny.quantize("_proj", group("int" if scheme == "int8" else "float", "channel", "token"))
    expected = tiny.logits(on.get(out.sequences))[:, -5:-1]
    assert relative_error(on.get(torch.stack(out.logits, 1)), expected) < 0.05
