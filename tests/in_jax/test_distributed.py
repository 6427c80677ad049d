"""A row-parallel layer across two processes, which talk over the loopback interface."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import run_python

WORKER = """
import os
import jax, numpy as np, jaxquant as jq

address = os.environ["COORDINATOR"]
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=int(os.environ["RANK"]),
    local_device_ids=[0],
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    initialization_timeout=120,
)

# By default Gloo listens on the address of the host's name.
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo))

from support import data, oracle
from support.checks import assert_same_bits, relative_error

x, w = data.floats((6, 512)), data.operand((32, 512), "int8")
codes = oracle.quantize(x, "int8")
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("model",), (kind,))

    def place(array, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    def layer(x, values, scale):
        out = jq.linear(x, jq.Quantized(values, scale), out_dtype="float32")
        return out, jq.quantize(x, "int8")

    arguments = place(x, None, "model"), place(w.values, None, "model"), place(w.scale)
    out, q = jax.jit(layer)(*arguments)
    assert relative_error(np.asarray(out), oracle.scaled_matmul(codes, w).exact) < 1e-6
    assert_same_bits(np.asarray(q.scale), codes.scale)
    for shard in q.values.addressable_shards:
        assert_same_bits(np.asarray(shard.data), codes.values[shard.index])
    print("shards", [shard.index[1].start for shard in q.values.addressable_shards])
jax.distributed.shutdown()
"""


@pytest.fixture
def address(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)  # gRPC would send loopback traffic there too
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_two_processes(address):
    def work(rank):
        environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        printed = run_python(WORKER, COORDINATOR=address, RANK=str(rank), **environment)
        return [line for line in printed.splitlines() if line.startswith("shards")]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [
            ["shards [0, 128]"] * 2,
            ["shards [256, 384]"] * 2,
        ]
