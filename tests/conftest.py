"""Runs each test on every framework and device: see the `on` fixture."""

import os

# Before any framework loads. Many workers share one GPU and a few cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)  # for the tests of sharding
pytest.register_assert_rewrite("support")

from support import targets  # noqa: E402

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


def pytest_configure(config):
    for marker in (
        "only(*words): runs `on` only the targets with these words, such as 'torch' or 'cuda'",
        "large: takes gigabytes of GPU memory",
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # JAX never gives memory back, so one worker takes all the large cases.
    for item in items:
        if item.get_closest_marker("large") and hasattr(config, "workerinput"):
            item.add_marker(pytest.mark.xdist_group("large"))
        if item.get_closest_marker("real_model") and hasattr(config, "workerinput"):
            item.add_marker(pytest.mark.xdist_group("real_model"))  # which makes the checkpoints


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
