import importlib.util
import os
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long tests")
    parser.addoption("--rocm", metavar="FOLDER", help="test against the ROCm libraries in this folder")
    parser.addoption("--tensorflow", metavar="PYTHON", help="test against the TensorFlow of this interpreter")


def pytest_configure(config):
    # A background job inherits an ignored SIGINT, and so would the programs that the tests of Ctrl-C start.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["HLOCC_VERIFY_PASSES"] = "1"
    config.addinivalue_line("markers", "slow: runs only with --slow")


def pytest_report_header():
    return (
        []
        if importlib.util.find_spec("torch")
        else ["tests/pytorch is left out, since torch is not installed"]
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HLOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_temporary_folder(tmp_path_factory):
    """Some tests call the back ends in this process, and those expect a folder of their own, as in a worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("temp")))
        yield


@pytest.fixture(autouse=True)
def same_random_numbers(request):
    """What a test draws from its module's generator must not depend on which tests ran before it."""
    for value in vars(request.module).values():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """`corpus("xla-hlo")` is the unpacked folder of that archive in HLOCC_CORPUS."""
    if not os.environ.get("HLOCC_CORPUS"):
        pytest.skip("HLOCC_CORPUS is not set")
    root = tmp_path_factory.mktemp("corpus")

    def folder(name):
        if not (root / name).exists():
            with tarfile.open(Path(os.environ["HLOCC_CORPUS"]) / f"{name}.tar.xz") as archive:
                archive.extractall(root, filter="data")
        return root / name

    return folder
