"""Runs each test on every framework and device: see the `on` fixture."""

import gc
import math
import os
import time
import types
import zlib

# Before any framework loads. Many workers share one GPU and a few cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault(
    "XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_cpu_parallel_codegen_split_count=1"
)

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)  # for the tests of sharding
pytest.register_assert_rewrite("support")

from support import targets  # noqa: E402
from support.fuzz.calls import Dice  # noqa: E402

STARTED = time.monotonic()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption(
        "--require-models",
        action="store_true",
        help="fail, not skip, without the Hugging Face Hub or llm-compressor",
    )
    parser.addoption("--tiny-models", metavar="FOLDER", help="keeps the tiny models between runs")
    parser.addoption("--rounds", type=int, default=1, help="multiplies the random examples")
    parser.addoption("--seed", type=int, default=0, help="picks other random examples")
    parser.addoption(
        "--stop-after",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="skips the rounds that have not begun by then, apart from the first",
    )


def pytest_configure(config):
    for marker in (
        "only(*words): runs `on` only the targets with these words, such as 'torch' or 'cuda'",
        "fuzz: draws random examples from `dice`, and is marked for that",
        "large: takes gigabytes of GPU memory",
        "slow: takes a minute or more on some machines, and so starts first",
        "real_model: downloads a model, and needs llm-compressor and transformers",
        "sanitize: a quick set that reaches every CUDA kernel, to run under compute-sanitizer",
    ):
        config.addinivalue_line("markers", marker)

    # What `--dist loadgroup` does. As a default option it would make xdist a requirement.
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True
    elif config.getoption("dist", None) == "load":
        config.option.dist = "loadgroup"


@pytest.hookimpl(trylast=True)  # so that a case's targets run in a row, and share its oracle
def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        words = {word for mark in metafunc.definition.iter_markers("only") for word in mark.args}
        names = [name for name in targets.NAMES if words <= set(name.split("-"))]
        metafunc.parametrize("on", names, indirect=True)
    if "dice" in metafunc.fixturenames:
        rounds = range(metafunc.config.getoption("--rounds"))
        params = [pytest.param(i, id=f"round{i}", marks=pytest.mark.fuzz) for i in rounds]
        metafunc.parametrize("dice", params, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    items.sort(key=lambda item: item.callspec.params["dice"] if "dice" in item.fixturenames else 0)
    # JAX never gives memory back, so one worker takes all the large cases.
    for item in items:
        if item.get_closest_marker("large") and hasattr(config, "workerinput"):
            item.add_marker(pytest.mark.xdist_group("large"))
        if item.get_closest_marker("real_model") and hasattr(config, "workerinput"):
            item.add_marker(pytest.mark.xdist_group("real_model"))  # which makes the checkpoints


@pytest.fixture(autouse=True, scope="module")
def _freeze_old_objects():
    """JAX keeps every program that it has compiled, and a collection would take seconds on them."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def find_target(request):
    """Looks a target up by name, and skips the test if this machine lacks it."""

    def find(name):
        if name.startswith("torch") and not targets.HAS_TORCH:
            pytest.skip("torch is not installed")
        if target := targets.find(name):
            return target
        give_up = pytest.fail if request.config.getoption("--require-gpu") else pytest.skip
        give_up(f"no GPU for {name}, or jaxquant was built without CUDA")

    return find


@pytest.fixture
def on(request, find_target):
    """The framework and device under test."""
    target = find_target(request.param)
    with target.as_default():
        yield target
    if request.node.get_closest_marker("large"):
        target.release_memory()


@pytest.fixture(scope="session")
def tiny_models(request, tmp_path_factory):
    """`tiny_models(architecture, scheme=None)` is a checkpoint's folder."""
    from support.architectures import TinyModels

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    give_up = pytest.fail if request.config.getoption("--require-models") else pytest.skip
    return TinyModels(request.config.getoption("--tiny-models") or shared / "tiny_models", give_up)


@pytest.fixture
def jax_on_the_cpu():
    """In every thread, as on a machine with no GPU."""
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    yield
    jax.config.update("jax_default_device", None)


@pytest.fixture
def dice(request):
    """Random choices, which depend only on `--seed` and on the test's name with its round."""
    if request.param and time.monotonic() - STARTED > request.config.getoption("--stop-after"):
        pytest.skip("the time is up")
    yield Dice(request.config.getoption("--seed"), zlib.crc32(request.node.name.encode()))
    if request.param:
        jax.clear_caches()  # a process can map only so many compiled programs


@pytest.fixture
def guard_bands_are_intact(monkeypatch):
    """Puts torch's results and scratch arrays, full of NaNs, between bands of the same bytes."""
    if not targets.HAS_TORCH:
        return lambda: True
    from support.layouts import GuardBands

    bands = GuardBands()
    monkeypatch.setattr("jaxquant._torch.bridge.allocate", bands.allocate)
    return bands.are_intact


@pytest.fixture
def record(monkeypatch):
    """Runs a function on tensors, and returns the bridge and the calls that were made to it."""
    torch_bridge = pytest.importorskip("jaxquant._torch.bridge")
    bridge = torch_bridge._BRIDGE

    def record(function, *args, **kwargs):
        calls = []

        def run(*call):
            calls.append(call)
            bridge.run(*call)

        with monkeypatch.context() as patch:
            patch.setattr("jaxquant._api.torch_replay.signature_of", lambda tensors: None)
            patch.setattr(torch_bridge, "_BRIDGE", types.SimpleNamespace(run=run))
            function(*args, **kwargs)
        return bridge, calls

    return record
