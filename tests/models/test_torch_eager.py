"""A quantised layer's repeated eager call skips its checks, and must still see every change."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils import prune  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import jaxquant as jq  # noqa: E402
from jaxquant._api import torch_replay  # noqa: E402
from jaxquant._torch import bridge  # noqa: E402
from jaxquant.torch import QuantizedLinear  # noqa: E402

pytestmark = pytest.mark.only("torch")
SCHEMES = ("int8", "fp8", "fp8-block")


@pytest.fixture
def checked(monkeypatch):
    """Counts the launches that took the usual path, starting with nothing to replay."""
    launches, launch = [], bridge.launch
    monkeypatch.setattr(torch_replay, "REPLAYS", {})
    monkeypatch.setattr(bridge, "launch", lambda *call: launches.append(launch(*call)))
    return launches


class Watched(TorchDispatchMode):
    """Under a mode, every call takes the usual path."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def assert_as_linear(layer, x, **options):
    with Watched():
        expected = jq.linear(x, layer.quantized_weight, layer.bias, **options)
    for _ in range(2):
        got = layer(x)
        assert (got.dtype, got.requires_grad) == (expected.dtype, expected.requires_grad)
        assert torch.equal(got, expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("n", "k"), [(136, 160), (8, 41)])
def test_layers_are_replayed_with_their_own_weights_and_gradients(on, checked, scheme, n, k):
    for replayed in (False, True, True):
        layer = QuantizedLinear(k, n, device=on.device, scheme=scheme)
        x = torch.randn(2, 3, k, device=on.device, requires_grad=True)
        checked.clear()
        got = layer(x)
        assert len(checked) == (not replayed)
        expected = jq.linear(x, layer.quantized_weight, layer.bias)
        assert torch.equal(got, expected)
        losses = (y.relu_().sum() for y in (got, expected))
        both = (torch.autograd.grad(loss, (x, layer.bias)) for loss in losses)
        assert all(map(torch.equal, *both))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_default_device_does_not_stop_replays(on, checked, mode):
    layer, x = QuantizedLinear(32, 8, device=on.device, scheme="fp8"), torch.ones(32).to(on.device)
    with mode():
        expected = layer(x)
        checked.clear()
        with torch.device("meta"):
            got = layer(x)
    assert not checked
    assert torch.equal(got, expected)


def test_each_change_is_seen(on):
    layer, other = (QuantizedLinear(64, 24, scheme="int8").to(on.device) for _ in range(2))
    x = torch.randn(4, 64, device=on.device)
    for change in (
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: layer.load_state_dict(other.state_dict(), assign=True),
        lambda: setattr(layer.weight_scale, "data", layer.weight_scale * 3),
        lambda: setattr(layer, "weight_codes", layer.weight_codes.T.contiguous().T),
        lambda: setattr(layer, "weight_codes", layer.weight_codes.contiguous()),
        lambda: layer.requires_grad_(False),
        layer.bfloat16,
        lambda: prune.l1_unstructured(layer, "bias", 0.5),
        lambda: setattr(other, "bias", None),
    ):
        change()
        for each in (x, x[1:], x.T.contiguous().T, torch._neg_view(x), x[:0], x.half(), x[0]):
            assert_as_linear(layer, each)
            assert_as_linear(other, each)
    with torch.autocast(on.device.type, torch.bfloat16):
        assert_as_linear(layer, x, out_dtype=torch.bfloat16)
    assert_as_linear(layer, x)
    with pytest.raises(TypeError, match="x must be"):
        layer(x.double())
    with pytest.raises(ValueError, match="device"):
        layer(x.to("meta"))
    assert layer.to("meta")(x.to("meta")).shape == (4, 24)


def test_tracers_and_subclasses_still_see_the_call(on):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Marked(torch.Tensor):
        pass

    layer = QuantizedLinear(32, 8, device=on.device, scheme="fp8").requires_grad_(False)
    x, other = torch.randn(2, 4, 32, device=on.device)
    layer(x)
    with torch.device(on.device):
        assert torch.equal(make_fx(layer)(x)(other), layer(other))
    assert type(layer(x.as_subclass(Marked))) is Marked
    layer.weight_scale.requires_grad_()
    with pytest.raises(TypeError, match="gradient"):
        layer(x).sum().backward()


@pytest.mark.only("torch", "cuda")
def test_a_replay_follows_the_stream_and_is_captured(on):
    layer = QuantizedLinear(256, 128, device=on.device, scheme="fp8").requires_grad_(False)
    x = torch.randn(4, 256, device=on.device)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own
        captured = layer(x)
    x.normal_()
    graph.replay()
    assert_as_linear(layer, x)
    assert torch.equal(captured, layer(x))
