"""The bridge to torch: streams, graphs, autograd and tensors with no data."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, model
from support.checks import assert_same_bits

torch = pytest.importorskip("torch")
trees = pytest.importorskip("torch.utils._pytree")

pytestmark = pytest.mark.only("torch")


def overwrite(inputs, others):
    for tensor, other in zip(trees.tree_leaves(inputs), trees.tree_leaves(others), strict=True):
        tensor.copy_(other)


@pytest.mark.only("cuda")
def test_runs_on_the_current_stream(on):
    inputs, fresh = on.put(model.inputs(0)), on.put(model.inputs(1))
    expected = on.get(model.run(**fresh))
    with torch.cuda.stream(torch.cuda.Stream()):
        model.run(**inputs)  # so that no allocation synchronises below
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would see the old inputs
        overwrite(inputs, fresh)
        results = model.run(**inputs)
    torch.cuda.synchronize()
    for got, wanted in zip(on.get(results), expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("rows", [5, 200])
def test_can_be_captured_in_a_graph(on, rows):
    """Capture fails if anything synchronises, or reads a scale or an index back to the host."""
    inputs = on.put(model.inputs(0, rows))
    model.run(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = model.run(**inputs)
    for seed in (1, 2):
        fresh = on.put(model.inputs(seed, rows))
        overwrite(inputs, fresh)
        graph.replay()
        for got, wanted in zip(on.get(results), on.get(model.run(**fresh)), strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.only("cpu")
def test_meta_tensors_get_the_shapes_of_real_ones(on):
    inputs = on.put(model.inputs())
    results = model.run(**trees.tree_map(lambda tensor: tensor.to("meta"), inputs))
    assert all(result.is_meta for result in results)
    assert [(r.shape, r.dtype) for r in results] == [
        (r.shape, r.dtype) for r in model.run(**inputs)
    ]


def test_gradient_is_an_error_and_not_a_detached_result(on):
    x = on.put(data.floats((2, 8))).requires_grad_()
    back = jq.dequantize(jq.quantize(x, "int8"))
    with pytest.raises(TypeError, match="no gradient"):
        back.sum().backward()


def test_parameters_work_with_or_without_grad_mode(on):
    x, kernel = data.floats((2, 32)), data.floats((8, 32))

    def layer(x, kernel):
        return jq.linear(x, jq.quantize_weight(kernel, "fp8", contract_axes=1))

    expected = on.call(layer, x, kernel)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        parameter = torch.nn.Parameter(on.put(kernel))
        with mode():
            assert_same_bits(on.call(layer, x, parameter), expected)


def test_default_dtype_and_device_do_not_leak_into_results(on):
    x = on.put(data.floats((2, 8)))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            qs = [jq.quantize(x, "int8"), jq.quantize(x, "int8", scale=0.5, zero_point=1)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert [q.scale.dtype for q in on.get(qs)] == [np.float32] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: torch.nested.as_nested_tensor([x, x]),
    ],
    ids=["coo", "csr", "nested"],
)
def test_tensor_that_is_not_dense_is_refused(convert):
    w = jq.quantize_weight(torch.ones(8, 16), "int8", contract_axes=1)
    x = torch.ones(4, 16)
    jq.linear(x, w)  # so that a like call could be replayed
    for call in (lambda x: jq.quantize(x, "int8"), lambda x: jq.linear(x, w)):
        with pytest.raises(TypeError, match="x must be a dense tensor"):
            call(convert(x))
