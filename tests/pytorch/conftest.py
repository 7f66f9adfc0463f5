import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]  # tests/conftest.py says so in the report's header


@pytest.fixture(scope="session", autouse=True)
def private_torch_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch")))
        yield


@pytest.fixture(autouse=True)
def fresh_dynamo():
    import torch

    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def exact_convolutions():
    """Eager mode is the oracle, so it must not round to TF32."""
    import torch

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def modules(monkeypatch):
    """The modules that the back end compiles during the test."""
    from hlocc import driver

    seen, compile_module = [], driver.compile_module
    monkeypatch.setattr(driver, "compile_module", lambda *args: seen.append(args[0]) or compile_module(*args))
    return seen
