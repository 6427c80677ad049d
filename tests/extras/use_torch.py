"""A torch model in 8 bits. scripts/check_extras.py runs this with only `torch` installed."""

import torch

from jaxquant.torch import quantize_model

torch.manual_seed(0)
x = torch.randn(2, 8, 128)
for scheme in ("int8", "fp8", "fp8-block"):
    model = torch.nn.TransformerEncoderLayer(128, 4, 256, dropout=0)
    exact = model(x)
    assert quantize_model(model, scheme).converted == ("linear1", "linear2")
    found = model(x)
    assert 0 < (found - exact).norm() < 0.1 * exact.norm()
    found.sum().backward()
    assert model.linear1.bias.grad.isfinite().all()
    assert torch.equal(torch.export.export(model, (x,)).module()(x), found)
