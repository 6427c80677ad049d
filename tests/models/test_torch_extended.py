"""`quantize_model` with `extended=True`: experts, `Conv1D` and layers like them."""

import copy

import pytest

from support.architectures import random_model
from support.checkpoints import TOKENS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from torch import nn  # noqa: E402

from jaxquant.torch import quantize_model  # noqa: E402

pytestmark = pytest.mark.only("torch")

SMALL = {"vocab_size": 258, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def distance(got, expected):
    return float((got - expected).detach().norm() / expected.detach().norm())


def experts_and_inputs(device, **changes):
    experts = random_model("qwen3_moe", num_hidden_layers=1, **changes).model.layers[0].mlp.experts
    torch.manual_seed(0)
    inputs = torch.randn(5, 128), torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)
    return experts.to(device), [each.to(device) for each in inputs]


@pytest.mark.parametrize(
    ("scheme", "activation"), [("int8", "gelu_pytorch_tanh"), ("fp8-block", "silu")]
)
def test_fused_experts_go_through_moe(on, scheme, activation, tmp_path):
    floats, inputs = experts_and_inputs(on.device, hidden_act=activation, moe_intermediate_size=96)
    experts = copy.deepcopy(floats)
    report = quantize_model(experts, scheme, extended=True)
    assert (report.converted, report.share) == (("",), 1)
    assert isinstance(experts, type(floats))
    assert distance(experts(*inputs), floats(*inputs)) < 0.08
    assert distance(experts.gate_up_proj, floats.gate_up_proj) < 0.04
    torch.save(experts, tmp_path / "experts.pt")
    assert torch.equal(
        torch.load(tmp_path / "experts.pt", weights_only=False)(*inputs), experts(*inputs)
    )

    x = inputs[0].requires_grad_()
    gradients = (torch.autograd.grad(own(*inputs).sum(), x)[0] for own in (experts, floats))
    assert distance(*gradients) < 0.1


def test_experts_that_moe_does_not_compute_are_left():
    experts, _ = experts_and_inputs("cpu", hidden_act="relu")
    assert "not plain gated ones" in quantize_model(experts, "int8", extended=True).left[""]


@pytest.mark.parametrize(
    ("architecture", "fields"), [("mixtral", {}), ("gpt2", SMALL | {"n_positions": 16})]
)
def test_without_the_option_a_warning_names_it(architecture, fields, tmp_path):
    model, tokens = random_model(architecture, **fields), torch.tensor(TOKENS)
    with pytest.warns(UserWarning, match="has only .* With extended=True"):
        first = quantize_model(model, "int8")
    assert any(reason.startswith("transformers.") for reason in first.left.values())
    second = quantize_model(model, "int8", extended=True)
    assert first.share < 0.5 < second.share

    model.save_pretrained(tmp_path)  # transformers' own, which stores the state
    restored = random_model(architecture, **fields)
    quantize_model(restored, "int8", extended=True)
    notes = restored.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert (notes.unexpected_keys, set(notes.missing_keys) - {"lm_head.weight"}) == ([], set())
    assert torch.equal(restored(tokens).logits, model(tokens).logits)


class Dense(nn.Module):
    def __init__(self, then=lambda y: y):
        super().__init__()
        self.kernel, self.offset = nn.Parameter(torch.randn(48, 48)), nn.Parameter(torch.randn(48))
        self.then = then

    def forward(self, rows):
        return self.then(torch.einsum("...k,kn->...n", rows, self.kernel) + self.offset)


class OwnForward(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_a_layer_is_converted_only_if_it_does_a_plain_linear_layers_work(on):
    floats = nn.ModuleDict({"dense": Dense(), "own": OwnForward(48, 48)})
    floats.update({"doubles": Dense(lambda y: 2 * y), "clamps": Dense(lambda y: y.clamp(max=1e9))})
    floats.update({"embedding": nn.Embedding(48, 48), "convolution": nn.Conv1d(48, 48, 1)})
    model, x = copy.deepcopy(floats.to(on.device)), torch.randn(2, 3, 48, device=on.device)
    assert quantize_model(model, "int8", extended=True).converted == ("dense", "own")
    assert 0 < distance(model.dense(rows=x), floats.dense(x)) < 0.02
    assert 0 < distance(model.own(x), floats.own(x)) < 0.02


@pytest.mark.parametrize("kind", ["experts", "dense", "linear"])
def test_a_float_state_is_quantised_into_the_same_memory(on, kind):
    if kind == "experts":
        floats, inputs = experts_and_inputs(on.device)
    else:
        floats = (Dense() if kind == "dense" else nn.Linear(48, 48)).to(on.device)
        inputs = [torch.randn(4, 48, device=on.device)]
    model, fresh = copy.deepcopy(floats.requires_grad_(False)), copy.deepcopy(floats)
    for parameter in model.parameters():
        parameter.zero_()
    for each in (model, fresh):
        quantize_model(each, "fp8-block", extended=True)
    addresses, out = [each.data_ptr() for each in model.buffers()], model(*inputs)
    if on.platform == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = model(*inputs)

    model.load_state_dict(floats.state_dict())
    assert [each.data_ptr() for each in model.buffers()] == addresses
    assert torch.equal(model(*inputs), fresh(*inputs))
    if on.platform == "cuda":
        graph.replay()
        assert torch.equal(out, fresh(*inputs))
