"""compile, opt, inspect, bench, cache and doctor, and the variables that steer the passes."""

import json
import re
from pathlib import Path

import pytest

import hlocc as library
from hlocc.frontend import parse


def test_emit_writes_each_stage_for_each_target(hlocc, examples):
    stages = [f"--emit={stage}" for stage in ("hlo", "plan", "llvm", "asm", "binary", "buffers", "c")]
    hlocc(
        "compile",
        examples / "softmax.hlo",
        "-t",
        "gfx90a:xnack-",
        "-t",
        "cpu",
        *stages,
        "--name",
        "soft",
        "-o",
        "out",
    )
    amd = {path.suffix: path.read_bytes() for path in Path("out/gfx90a_xnack-").iterdir()}
    assert (
        b"amdgpu_kernel" in amd[".ll"] and b"s_endpgm" in amd[".s"] and amd[".hsaco"].startswith(b"\x7fELF")
    )
    assert b"soft_" in amd[".h"] and b"parameter0+0:64000 -> result0+0:64000" in amd[".txt"]
    assert "exponential" in [x.opcode for x in parse(Path("out/cpu/soft.hlo").read_text()).entry.instructions]


def test_compile_refuses_before_it_writes(hlocc, examples):
    Path("own.hlo").write_text("x = f32[2] parameter(0)")
    assert "overwrite the input" in hlocc("compile", "own.hlo", "-o", "own.hlo", status=1).err
    assert "C identifier" in hlocc("compile", "own.hlo", "--emit=hlo", "--name=../x", "-o", "d", status=1).err
    hlocc("compile", "own.hlo", "-t", "cpu", "-t", "tpu", "--emit=hlo", "-o", "d", status=1)
    assert [path.name for path in Path().iterdir()] == ["own.hlo"]


TWICE = "x = f32[4] parameter(0)\na = f32[4] sine(x)\nb = f32[4] sine(x)\ndead = f32[4] cosine(x)\nc = f32[4] add(a, b)"


def test_opt_runs_only_the_passes_that_it_is_given(hlocc):
    Path("twice.hlo").write_text(TWICE)
    for passes, counts in [("none", (2, 1)), ("dce", (2, 0)), ("cse,dce", (1, 0))]:
        text = hlocc("opt", "twice.hlo", "--passes", passes).out
        assert (text.count(" sine("), text.count(" cosine(")) == counts
    assert "the passes are inline" in hlocc("opt", "twice.hlo", "--passes", "cse,fold", status=1).err


def test_every_listed_pass_runs_alone_and_the_listed_pipeline_is_the_default(hlocc, examples):
    listing = hlocc("opt", "--list-passes").out
    for name in re.findall(r"(?m)^(\S+) +(?:optional|required)$", listing):
        for example in ("diffusion.hlo", "mlp.mlir"):
            assert "ENTRY" in hlocc("opt", examples / example, "--passes", name).out
    whole = hlocc("opt", examples / "mlp.mlir", "--passes", listing.split()[-1]).out
    assert whole == hlocc("opt", examples / "mlp.mlir").out


def test_the_pipeline_can_be_replaced(hlocc, monkeypatch):
    Path("twice.hlo").write_text(TWICE)
    required = re.findall(r"(?m)^(\S+) +required$", hlocc("opt", "--list-passes").out)
    order = [name for name in hlocc("opt", "--list-passes").out.split()[-1].split(",") if name in required]
    monkeypatch.setenv("HLOCC_PIPELINE", ",".join(order))
    assert hlocc("opt", "twice.hlo").out.count(" sine(") == 2
    assert "check passed" in hlocc("run", "twice.hlo", "--check").out
    assert "must start with inline" in hlocc("run", "twice.hlo", "--pipeline", "cse", status=1).err


def test_xla_flags_dump_and_disable_passes_even_when_the_cache_is_warm(hlocc, monkeypatch):
    text = f"HloModule ../up\nENTRY main {{ {TWICE} }}"
    flags = "--xla_unknown=1 --xla_disable_hlo_passes=cse,layout-assignment"
    monkeypatch.setenv("XLA_FLAGS", flags)
    library.compile(text)
    monkeypatch.setenv("XLA_FLAGS", f"{flags} --xla_dump_to='my dumps' --xla_dump_hlo_pass_re=^(inl|exp)\\w+")
    for _ in range(2):
        library.compile(text)
    names = sorted(re.sub(r"\.\d{4}", "", path.name) for path in Path("my dumps").iterdir())
    stages = ["after_expand", "after_inline", "after_optimizations", "before_optimizations"]
    assert names == [f"module_000{n}.___up.{stage}.txt" for n in range(2) for stage in stages]
    assert Path("my dumps/module_0000.___up.after_optimizations.txt").read_text().count(" sine(") == 2
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_pass_re=(")
    with pytest.raises(library.Error, match="not a pattern"):
        library.compile(text)


def test_an_ignored_flag_warns_if_it_would_change_results(hlocc, examples, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_allow_excess_precision=false --xla_gpu_autotune_level=0")
    said = hlocc("run", examples / "softmax.hlo").err
    assert "ignores --xla_allow_excess_precision" in said and "autotune" not in said


def test_xlas_deterministic_flag_is_ours(monkeypatch):
    def binaries(**options):
        return [kernel.binary for kernel in library.compile(scatter, "gfx942", **options).kernels]

    scatter = """sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    ENTRY main { t = f32[5000] parameter(0)  i = s32[900] parameter(1)  u = f32[900] parameter(2)
      ROOT s = f32[5000] scatter(t, i, u), inserted_window_dims={0}, scatter_dims_to_operand_dims={0},
        index_vector_dim=1, to_apply=sum }"""
    usual = binaries()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert usual != binaries() == binaries(deterministic=True)


def test_inspect_shows_the_resources_in_an_artifact(hlocc, examples):
    hlocc("compile", examples / "softmax.hlo", "-t", "gfx942", "-o", "model.hlx")
    header, row = hlocc("inspect", "model.hlx").out.splitlines()[-2:]
    assert header.split()[3:7] == ["registers", "LDS", "spills", "occupancy"]
    assert re.search(r"\d+ x \d+ +\d+ +\S+ \w*B +0 +\d/8 .*reduce x2.*softmax.hlo:26", row)


def test_text_from_the_input_cannot_steer_the_terminal(hlocc):
    Path("odd.hlo").write_text(
        'y = f32[4] sine(f32[4] x), metadata={source_file="\\033[2J.py" source_line=1}'
    )
    assert "\\x1b[2J.py:1" in hlocc("inspect", "odd.hlo").out


def test_bench_counts_bytes_and_flops_and_writes_a_trace(hlocc, examples):
    out = hlocc(
        "bench", examples / "mlp.mlir", "-t", "gfx942", "--device", "emulator", "--trace", "t.json"
    ).out
    assert "say nothing about a GPU" in out and f"{2 * 32 * 64 * 128:.3g}" in out and "28.25 KiB" in out
    events = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["args"]["source"].rsplit(":", 2)[1] for event in events] == ["6", "12"]
    assert re.search(r"(?s)a call.*\d%.*roofline: a copy moves", hlocc("bench", examples / "softmax.hlo").out)


def test_the_cache_commands(hlocc, examples, monkeypatch):
    monkeypatch.setenv("HLOCC_CACHE_DIR", "own")
    hlocc("compile", examples / "softmax.hlo", "-o", "model.hlx")
    assert re.search(r"entries +[1-9]", hlocc("cache", "stats").out)
    assert "removed: 0;" in hlocc("cache", "prune").out
    assert "500M" in hlocc("cache", "prune", "--size", "lots", status=1).err
    assert "left: 0 " in hlocc("cache", "clear").out


def test_doctor_tests_the_default_target(hlocc):
    assert "passed on cpu" in hlocc("doctor").out
