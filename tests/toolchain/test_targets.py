from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import assert_matches_xla, normal

import hlocc
from hlocc.targets import amd, missing_cpu_features, parse_target, runs_on


@pytest.mark.parametrize(
    ("name", "chip", "wave_size", "matrix_unit"),
    [
        ("gfx906", "gfx906", 64, ""),
        ("gfx90a:sramecc+:xnack-", "gfx90a", 64, "mfma"),
        ("gfx1012", "gfx1012", 32, ""),
        ("gfx1037", "gfx10-3-generic", 32, ""),
        ("gfx1104", "gfx11-generic", 32, "wmma"),
        ("gfx1201", "gfx1201", 32, "wmma"),
        ("sm_90a", "sm_90", 32, "mma"),
    ],
)
def test_a_chip_follows_from_its_family(name, chip, wave_size, matrix_unit):
    target = parse_target(name)
    assert (target.chip, target.wave_size, target.matrix_unit) == (chip, wave_size, matrix_unit)


@pytest.mark.parametrize(
    "name",
    [
        "gpu",
        "gfx",
        "gfx803",
        "gfx942:xnack",
        "gfx1100:xnack+",
        "gfx942:xnack+:xnack-",
        "sm_75",
        "cpu:z80",
    ],
)
def test_a_bad_name_is_named(name):
    with pytest.raises(hlocc.Error, match=name.partition(":")[0]):
        parse_target(name)


@pytest.mark.parametrize(
    ("target", "device", "runs"),
    [
        ("gfx90a", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack+", "gfx90a:sramecc+:xnack-", False),
        ("gfx1100", "gfx1101", False),
        ("gfx1104", "gfx1101", True),
        ("gfx942", "sm_90", False),
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_90", "sm_100", False),
    ],
)
def test_which_devices_run_which_code(target, device, runs):
    assert runs_on(parse_target(target), device) == runs


def test_host_features_agree_with_llvm():
    present = {name for name, found in llvm.get_host_cpu_features().items() if found}
    host = parse_target("cpu")
    assert {feature[1:] for feature in host.features.split(",")} <= present
    for name in ("cpu:x86-64-v3", "cpu:znver4", "cpu:neoverse-v1"):
        other = parse_target(name)
        lacking = {feature[1:] for feature in other.features.split(",")} - present
        assert bool(missing_cpu_features(other.triple, other.features)) == bool(lacking)


def test_a_new_chip_takes_one_row(monkeypatch):
    """As docs/internals/kernels.md says. The row here gives an APU its own count of compute units."""
    relative = amd.family_of("gfx1103")
    row = relative._replace(pattern="1104", machine=replace(relative.machine, compute_units=12))
    monkeypatch.setattr(amd, "FAMILIES", [row, *amd.FAMILIES])
    assert parse_target("gfx1104").compute_units == 12
    a = normal(64, 64, dtype=np.float16)
    assert_matches_xla(lambda a: (a @ a).sum(0), a, target="gfx1104", tolerance=2e-3)


@pytest.mark.parametrize("chip", ["gfx902", "gfx904"])
def test_the_emulator_runs_the_oldest_chips(chip):
    assert_matches_xla(lambda x: (x * x).sum(1), normal(4, 100), target=chip)
