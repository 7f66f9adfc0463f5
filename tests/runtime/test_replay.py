"""Graph replay in loops as users write them, counted by the emulated HIP."""

import functools
import itertools
import threading

import numpy as np
import pytest

import hlocc
from hlocc.ir import Shape, dtypes
from hlocc.program import thunks as t
from hlocc.runtime import devices, libraries, rocm
from hlocc.runtime.emulated.hip import EmulatedHip
from hlocc.runtime.executor import graphs
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

TARGET = parse_target("gfx942")
LAYERS, WIDTH = 24, 8
WARM_UP = 8
ROW = Shape(dtypes.F32, (WIDTH,))


class Adder:
    """A library whose one function adds two rows."""

    calls = 0
    on_call = staticmethod(lambda: None)

    def describe(self, config):
        return rocm.Call("adder", "f32")

    def prepare(self, config, device):
        hip = device.driver.library
        hip.synchronous_call()

        def run(pointers, stream):
            self.calls += 1
            self.on_call()
            a, b, total = (hip.view(device.ordinal, p, ROW.nbytes).view(np.float32) for p in pointers)
            hip.launch_work(stream, lambda: np.add(a, b, out=total))

        return run


@pytest.fixture
def adder(monkeypatch):
    library = Adder()
    monkeypatch.setattr(libraries, "handler", lambda name: library)
    monkeypatch.setattr(devices, "_devices", {})
    return library


def gpu(ordinal=0):
    device = devices.device_for(TARGET, f"emulator:{ordinal}")
    device.allocator.is_exact = False  # so that addresses are reused, as on a card
    return device


@functools.cache
def training_step(donates):
    """(batch, *weights) -> (loss, *weights + batch), where the loss is twice the batch."""

    def row(allocation):
        return t.Slice(allocation, 0, ROW.nbytes)

    def add(*places):
        return t.LibraryThunk("adder", {}, places, 1, (), ())

    batch, *weights = (row(t.FIRST_PARAMETER + n) for n in range(LAYERS + 1))
    loss, *updated = (row(t.FIRST_PARAMETER + LAYERS + 1 + n) for n in range(LAYERS + 1))
    gradient = row(t.SCRATCH)
    updates = [add(new if donates else old, gradient, new) for old, new in zip(weights, updated)]
    thunks = t.CopyThunk(batch, gradient), *updates[:9], add(gradient, gradient, loss), *updates[9:]
    program = t.Program("step", TARGET.name, [ROW] * (LAYERS + 1), [ROW] * (LAYERS + 1), thunks, [], b"", 256)
    program.donations.update({n: n for n in range(1, LAYERS + 1)} if donates else {})
    return program


def train(device, steps, *, donates=False, kept=None):
    """Yields after each step. Batch n is all n, and is `kept` with its loss if that is a list."""
    step = LoadedProgram(training_step(donates), device)
    weights = [device.put(np.full(WIDTH, n, np.float32)) for n in range(LAYERS)]
    for number in range(steps):
        batch = device.put(np.full(WIDTH, number, np.float32))
        loss, *weights = step([batch, *weights])
        if kept is not None:
            kept += batch, loss
        np.testing.assert_array_equal(loss, 2 * number)
        yield
    np.testing.assert_array_equal(np.array(weights)[:, 0], np.arange(LAYERS) + sum(range(steps)))


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("donates", [False, True])
def test_a_training_loop_calls_the_library_only_for_what_it_keeps(donates, keeps, adder):
    device, steps = gpu(), 3 * graphs.ENTRIES
    loop = train(device, WARM_UP + steps, donates=donates, kept=[] if keeps else None)
    list(itertools.islice(loop, WARM_UP))
    adder.calls, calls = 0, device.driver.bindings.calls
    calls.clear()
    list(loop)
    assert calls["hipStreamBeginCapture"] == 0
    if keeps:
        assert adder.calls == steps and calls["hipGraphLaunch"] <= steps * LAYERS // 2
    else:
        assert adder.calls == 0 and calls["hipGraphLaunch"] == steps


def test_captures_that_do_not_pay_become_rare(adder):
    device, kept = gpu(), []
    step = LoadedProgram(training_step(False), device)
    for _ in range(6 * graphs.ENTRIES):
        kept.append(device.put(np.ones(WIDTH, np.float32)))
        for _ in range(2):
            step([kept[-1]] * (LAYERS + 1))
    assert (
        device.driver.bindings.calls["hipStreamBeginCapture"] <= (graphs.ENTRIES + 1) * step.plan.graph_count
    )


@pytest.mark.parametrize(
    ("version", "setting", "replays"),
    [((7, 2), "", False), ((7, 2), "1", True), ((7, 14), "", True), ((7, 14), "0", False)],
)
def test_graphs_follow_the_setting_and_then_the_version(version, setting, replays, adder, monkeypatch):
    monkeypatch.setattr(EmulatedHip, "version", rocm.hip_version(*version) + 51831)
    monkeypatch.setenv("HLOCC_GRAPHS", setting)
    list(train(gpu(), WARM_UP))
    assert bool(gpu().driver.bindings.calls["hipStreamBeginCapture"]) == replays


def during_a_capture(adder, work):
    """Trains on GPU 0, and starts `work` on another thread while the first graph is being captured."""
    device, outcome = gpu(), []
    thread = threading.Thread(target=lambda: outcome.append(work()))

    def start():
        if device.driver.bindings.calls["hipStreamBeginCapture"] and not thread.ident:
            thread.start()
            thread.join(0.5)

    adder.on_call = start
    list(train(device, WARM_UP))
    thread.join()
    assert outcome


def test_two_threads_never_build_graphs_at_once(adder):
    other = train(gpu(1), WARM_UP)
    next(other)
    during_a_capture(adder, lambda: list(other))


def test_a_library_is_not_set_up_during_a_capture(adder):
    other = gpu(1)
    during_a_capture(adder, lambda: LoadedProgram(training_step(False), other))


def test_python_that_makes_another_gpu_current_does_no_harm(adder, monkeypatch):
    prepare, other = adder.prepare, gpu(1)

    def wandering(config, device):
        run = prepare(config, device)
        return lambda *arguments: (run(*arguments), other.activate())

    monkeypatch.setattr(adder, "prepare", wandering)
    list(train(gpu(), WARM_UP))


def test_a_bad_setting_is_named(adder, monkeypatch):
    monkeypatch.setenv("HLOCC_GRAPHS", "sometimes")
    with pytest.raises(hlocc.Error, match="HLOCC_GRAPHS must be 0 or 1"):
        next(train(gpu(), 1))


def test_a_loop_that_is_entered_again_and_again_settles_on_its_graphs(adder):
    """Each pass lets go of its last loss, so the loss and the weights meet in new pairs of addresses."""
    device = gpu()
    step, batch = LoadedProgram(training_step(False), device), device.put(np.ones(WIDTH, np.float32))
    weights, calls = [batch] * LAYERS, []
    for steps in (4, 5, 5, 4, 6, 5, 4, 7):
        adder.calls = 0
        for _ in range(steps):
            loss, *weights = step([batch, *weights])
        del loss
        calls.append(adder.calls)
    assert calls[0] and not any(calls[4:])
