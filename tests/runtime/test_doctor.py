import pytest

from hlocc import doctor
from hlocc.doctor import benchmark, self_test
from hlocc.runtime import devices, discovery
from hlocc.runtime.driver import Driver
from hlocc.runtime.emulated.hip import EmulatedHip
from hlocc.targets import parse_target


@pytest.mark.parametrize("target", ["cpu", pytest.param("gfx1100", marks=pytest.mark.slow)])
def test_the_self_test_passes(target, monkeypatch):
    monkeypatch.setenv("HLOCC_DEVICE", "cpu" if target == "cpu" else "emulator")
    findings = list(doctor.run_self_test(parse_target(target), list(self_test.CASES)))
    assert [finding for finding in findings if not finding.ok] == []


def test_a_wrong_result_fails_the_report(monkeypatch):
    interpret = self_test.interpret
    monkeypatch.setenv("HLOCC_TARGET", "cpu")
    monkeypatch.setattr(self_test, "interpret", lambda *args: [x * 1.01 for x in interpret(*args)])
    *_, test, summary = doctor.report()
    assert "WRONG" in test.text and not summary.ok


@pytest.fixture
def emulated(monkeypatch):
    """A target whose emulated GPU reuses addresses, as a card does, so that graphs are replayed."""
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setenv("HLOCC_DEVICE", "emulator")
    monkeypatch.setenv("HLOCC_LIBRARIES", "0")

    def target():
        devices.device_for(parse_target("gfx942")).allocator.is_exact = False
        return parse_target("gfx942")

    return target


def test_the_benchmark_times_launches_and_replays(emulated):
    [row] = benchmark.measure(benchmark.cases(16)[1], target := emulated())
    assert row.launched_seconds and row.replayed_seconds and not row.problem
    assumed = target.machine.bandwidth.value
    assert f"bandwidth={row.rate:.3g} (assumed {assumed:.3g})" in benchmark.tuning_row(target, [row])


def test_the_benchmark_notices_a_graph_that_does_nothing(emulated, monkeypatch):
    monkeypatch.setattr(EmulatedHip, "hipGraphLaunch", lambda *_: 0)
    [row] = benchmark.measure(benchmark.cases(16)[0], emulated())
    assert "WRONG" in row.problem and "under graph replay" in row.problem


@pytest.mark.slow
def test_every_case_of_the_benchmark_is_right(emulated):
    rows = list(benchmark.benchmark(emulated()))
    assert len(rows) == len(benchmark.cases(64)) and not [row for row in rows if row.problem]


def test_the_report_says_which_calls_amds_libraries_get(monkeypatch):
    gpus = discovery.list_gpus(Driver("amd", EmulatedHip("gfx1100"), "a stand-in"))[:2]
    monkeypatch.setattr(discovery, "find_gpus", lambda vendor: gpus)
    found = {label: text for label, text, _ in doctor._gpus("amd")}
    assert "f16, bf16: the library" in found["hipBLASLt"] and "f32: generated" in found["hipBLASLt"]
    assert "reference kernel" in found["MIOpen"] and "HSA_NO_SCRATCH_RECLAIM" in found["RCCL"]
