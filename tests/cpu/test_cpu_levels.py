"""The choice of kernels and of threads, which a process makes once."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _core

from support import data, targets
from support.checks import assert_same_bits
from support.processes import run_python

LEVELS = _core.cpu_levels()
OWN_QUANTIZERS = ("portable", "avx2")
TESTS = Path(__file__).parents[1]
THREADED_FILES = ["cpu/test_cpu_products.py", "cpu/test_cpu_quantizers.py"]
SPECIAL_FILES = [
    "kernels/test_special_values.py",
    "kernels/test_fused.py",
    "vllm_ops/test_vllm_vectors.py",
]
THREADED = {"OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
two_linux_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="reads /proc, and needs two cores",
)


def level_under(name):
    script = "import jaxquant; print(jaxquant._core.cpu_levels()[-1])"
    return run_python(script, JAXQUANT_CPU_LEVEL=name)


@pytest.mark.parametrize("level", LEVELS)
def test_kernels_at_each_level_with_threads(level):
    if level.endswith("vnni") and level_under(level) != level:
        pytest.skip(f"this processor has a higher level, but not {level}")
    # The highest level runs the whole suite anyway, and some share their quantisers with a lower.
    files = THREADED_FILES + (
        SPECIAL_FILES if level in OWN_QUANTIZERS and level != LEVELS[-1] else []
    )
    arguments = ["-qx", "-pno:cacheprovider", "-k", "torch-cpu or thread"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments, *(TESTS / f for f in files)],
        env=os.environ | {"JAXQUANT_CPU_LEVEL": level, "JAX_PLATFORMS": "cpu"} | THREADED,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_level_can_be_lowered_but_not_raised():
    assert level_under("portable") == "portable"
    if not os.environ.get("JAXQUANT_CPU_LEVEL"):
        assert level_under("amx") == LEVELS[-1]


def test_an_unknown_level_is_refused():
    printed = run_python(
        """
import numpy as np, jaxquant as jq
print(jq._core.cpu_kernels())
try:
    jq.quantize(np.ones(4, "float32"), "int8").values.block_until_ready()
except Exception as error:
    print(error)
""",
        JAXQUANT_CPU_LEVEL="avx3",
        JAX_PLATFORMS="cpu",
    )
    assert printed.count("JAXQUANT_CPU_LEVEL is 'avx3', but must be one of portable, avx2") == 2


@pytest.mark.only("jax", "cpu")
def test_another_processor_reads_a_packed_weight_alike(on, tmp_path):
    a, b = on.put(data.operands("int8_zero_point", 20, 70, 131))
    path = tmp_path / "operands.pickle"
    path.write_bytes(pickle.dumps((a, jq.pack(b))))
    script = f"""
import pathlib, pickle, numpy as np, jaxquant as jq
path = pathlib.Path({str(path)!r})
out = jq.scaled_matmul(*pickle.loads(path.read_bytes()), out_dtype="float32")
np.save(path.with_suffix(".npy"), out)
"""
    run_python(script, JAXQUANT_CPU_LEVEL="portable", JAX_PLATFORMS="cpu")
    expected = on.get(jq.scaled_matmul(a, b, out_dtype="float32"))
    assert_same_bits(np.load(path.with_suffix(".npy")), expected)


COUNT_WORKERS = """
import os, pathlib
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import numpy as np, jaxquant as jq

def workers(rows):
    x = np.ones((rows, 256), "float32")
    out = jq.linear(x, jq.pack(jq.quantize(x[:64], "int8")))
    assert np.allclose(out, 256)
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum(name.read_text() == "jaxquant\\n" for name in names)

print(workers(4), workers(8192))
"""


@two_linux_cores
@pytest.mark.parametrize(
    ("asked", "cores", "workers"), [("2", 8, 1), ("1", 8, 0), ("8", 1, 0), ("", 2, 1)]
)
def test_threads_keep_to_their_limits_and_small_calls_start_none(asked, cores, workers):
    script = COUNT_WORKERS.format(cores=cores)
    assert run_python(script, OMP_NUM_THREADS=asked, JAX_PLATFORMS="cpu") == f"0 {workers}"


@two_linux_cores
def test_a_worker_is_woken_away_from_its_caller_but_within_the_affinity():
    script = """
import os, pathlib, time
cores = set(sorted(os.sched_getaffinity(0))[:2])
os.sched_setaffinity(0, cores)
import numpy as np, jaxquant as jq

x, sizes = np.ones((1024, 256), "float32"), set()
for _ in range(50):  # a worker that its caller had to wait for gets both cores back
    jq.quantize(x, "int8").values.block_until_ready()
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    (worker,) = (int(name.parent.name) for name in names if name.read_text() == "jaxquant\\n")
    assert os.sched_getaffinity(worker) <= cores == os.sched_getaffinity(0)
    sizes.add(len(os.sched_getaffinity(worker)))
    time.sleep(0.005)
print(min(sizes))
"""
    assert run_python(script, OMP_NUM_THREADS="2", JAX_PLATFORMS="cpu") == "1"


@two_linux_cores
@pytest.mark.skipif(not targets.HAS_TORCH, reason="torch is not installed")
def test_torch_calls_follow_torch_s_threads_and_survive_a_fork():
    script = """
import os, signal, numpy as np, torch, jaxquant as jq
x = torch.from_numpy(np.ones((2048, 1024), "float32"))

def new_threads(x):
    before = len(os.listdir("/proc/self/task"))
    assert (jq.quantize(x, "int8").values.numpy() == 127).all()
    return len(os.listdir("/proc/self/task")) - before

torch.set_num_threads(1)
new_threads(x[:1])
counts = [new_threads(x)]
torch.set_num_threads(2)
counts += [new_threads(x[:1]), new_threads(x)]
if (child := os.fork()) == 0:
    signal.alarm(60)
    new_threads(x)
    os._exit(0)
print(*counts, os.waitpid(child, 0)[1])
"""
    assert run_python(script, OMP_NUM_THREADS="2", JAX_PLATFORMS="cpu") == "0 0 1 0"
