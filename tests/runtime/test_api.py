"""Arguments, artifacts, and the cache of whole programs."""

import dataclasses
import gc
import json
import logging
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import hlocc
from hlocc import driver, timings
from hlocc.driver import compilation
from hlocc.program import artifact, thunks
from hlocc.runtime import libraries
from hlocc.targets import parse_target

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def program(scale=3, name="scaled", file="first.py"):
    return f"""HloModule {name}_module
    ENTRY e {{
      x = f32[2,3] parameter(0)
      c = f32[3] constant({{1, 2, {scale}}})
      b = f32[2,3] broadcast(c), dimensions={{1}}
      ROOT {name} = f32[2,3] multiply(x, b), metadata={{source_file="{file}" source_line=7}}
    }}"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "takes 1 arguments, but was given 0"),
        ((X.T,), r"argument 0 must be f32\[2,3\].*not f32\[3,2\]"),
        ((X.astype(np.float64),), r"not f64\[2,3\]"),
        (("text",), "not str"),
        (([[1, 2, 3], [4]],), "argument 0 must be"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(hlocc.Error, match=message):
        hlocc.compile(program(), "cpu")(*arguments)


def test_lists_take_the_parameters_type():
    executable = hlocc.compile(program(), "cpu")
    assert executable.parameters == [((2, 3), np.float32)]
    np.testing.assert_array_equal(executable(X.tolist())[0], X * [1, 2, 3])


@pytest.mark.parametrize(
    ("device", "message"),
    [("tpu", "unknown device"), ("gpu", "compiled for cpu"), ("emulator", "AMD code only")],
)
def test_wrong_devices(device, message):
    with pytest.raises(hlocc.Error, match=message):
        hlocc.compile(program(), "cpu")(X, device=device)


def test_an_artifact_of_several_targets_runs_the_one_that_fits(tmp_path):
    targets = ("cpu:x86-64", "cpu:aarch64", "gfx1100")
    artifact.write(tmp_path / "a.hlx", [hlocc.compile(program(), target)._program for target in targets])
    executable = hlocc.load(tmp_path / "a.hlx")
    for device in ("cpu", "emulator"):
        np.testing.assert_array_equal(executable(X, device=device)[0], X * [1, 2, 3])
    executable.save(tmp_path / "b.hlx")
    assert (tmp_path / "a.hlx").read_bytes() == (tmp_path / "b.hlx").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["a.hlx", "b.hlx"]


def test_loading_checks_the_cpus_features(tmp_path):
    compiled = hlocc.compile(program(), "cpu")._program
    artifact.write(tmp_path / "a.hlx", [dataclasses.replace(compiled, features="+warp-drive")])
    with pytest.raises(hlocc.Error, match="warp-drive, which this one lacks"):
        hlocc.load(tmp_path / "a.hlx")


def test_damaged_and_newer_artifacts_are_refused(tmp_path):
    path, executable = tmp_path / "a.hlx", hlocc.compile(program(), "cpu")
    executable.save(path)
    data = path.read_bytes()
    code = data.index(executable.kernels[0].binary) + 100
    for damaged in (b"", data[:-30], data[:code] + bytes([data[code] ^ 1]) + data[code + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(hlocc.Error, match="damaged"):
            hlocc.load(path)
    outside = thunks.CopyThunk(thunks.Slice(2, 8, 24), thunks.Slice(3, 0, 24))
    artifact.write(path, [dataclasses.replace(executable._program, thunks=(outside,))])
    with pytest.raises(hlocc.Error, match="outside its allocation"):
        hlocc.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "hlx", "version": 99, "targets": ["cpu"]}))
    with pytest.raises(hlocc.Error, match="version 99"):
        hlocc.load(path)
    with pytest.raises(hlocc.Error, match="cannot write"):
        executable.save(tmp_path / "missing" / "a.hlx")


def phases(text, **options):
    with timings.recording() as seconds:
        executable = hlocc.compile(text, "cpu", **options)
    return executable, set(seconds)


def test_a_hit_ignores_names_but_shows_the_callers_own(caplog):
    assert "passes" in phases(program(41))[1]
    assert "parse" not in phases(program(41))[1]
    with caplog.at_level(logging.DEBUG, "hlocc.cache"):
        renamed, ran = phases(program(41, "other", "second.py"))
    assert "passes" not in ran and "1 hit" in caplog.text
    assert renamed._program.name == "other_module"
    assert renamed._program.thunks[0].origins[-1] == thunks.Origin("other", "multiply", "second.py:7")
    np.testing.assert_array_equal(renamed(X)[0], X * [1, 2, 41])


def test_other_constants_and_options_miss():
    phases(program(42))
    changed, ran = phases(program(43))
    assert "passes" in ran and "passes" in phases(program(42), disable_passes=["cse"])[1]
    np.testing.assert_array_equal(changed(X)[0], X * [1, 2, 43])


def test_an_entry_is_stale_once_a_library_answers_differently(monkeypatch):
    class Library:
        version = 1

        def answer(self, question, device):
            return {"algorithm": (self.version, 0)}

    library, optimize = Library(), compilation.optimize
    monkeypatch.setattr(libraries, "handler", lambda name: library)
    monkeypatch.setattr(
        compilation,
        "optimize",
        lambda m, c, *rest: c.device.ask("x", {"dims": (1, 2)}) and optimize(m, c, *rest),
    )
    assert ["passes" in phases(program(44))[1] for _ in range(2)] == [True, False]
    library.version = 2
    assert "passes" in phases(program(44))[1]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_cycle_collector_rests_during_a_compile_and_is_restored(was_enabled, monkeypatch):
    def fail(*_):
        raise hlocc.Error(f"collecting: {gc.isenabled()}")

    monkeypatch.setattr(compilation, "optimize", fail)
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(hlocc.Error, match="collecting: False"):
            hlocc.compile(program(45), "cpu")
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_libraries_are_off_when_cross_compiling_for_amd(monkeypatch):
    assert not driver.resolve_options(parse_target("gfx908")).libraries
    assert driver.resolve_options(parse_target("sm_80")).libraries
    monkeypatch.setenv("HLOCC_LIBRARIES", "0")
    assert not driver.resolve_options(parse_target("sm_80")).libraries


def test_a_warm_start_needs_neither_llvm_nor_triton_and_exits_cleanly():
    hlocc.compile(program(), "cpu")(X)
    script = (
        "import sys, hlocc\n"
        "kept = hlocc.compile(sys.argv[1], 'cpu')([[1, 1, 1], [2, 2, 2]])\n"
        "assert not {'llvmlite', 'triton', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, program()], check=True)
