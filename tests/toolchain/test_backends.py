import io
import logging
import shutil
from dataclasses import replace

import pytest
from elftools.elf.elffile import ELFFile
from sample_kernels import Product, Text, library_call, store

import hlocc
from hlocc.targets import parse_target
from hlocc.toolchain import compile_kernels, find_tools, fingerprint
from hlocc.toolchain.retarget import with_plain_literals
from hlocc.toolchain.triton_backend import without_poison_lanes

pytestmark = pytest.mark.usefixtures("cache_folder")


def build(description, target, **options):
    return compile_kernels([description], parse_target(target), **options)[0]


def symbols(kernel):
    table = ELFFile(io.BytesIO(kernel.binary)).get_section_by_name(".symtab")
    return {symbol.name: symbol["st_shndx"] for symbol in table.iter_symbols() if symbol.name}


# The last column is EF_AMDGPU_MACH, from LLVM's AMDGPU user guide.
@pytest.mark.parametrize(
    ("target", "version", "machine"),
    [
        ("gfx906", 5, 0x2F),
        ("gfx942", 5, 0x4C),
        ("gfx1100", 5, 0x41),
        ("gfx1201", 5, 0x4E),
        ("gfx1104", 6, 0x54),
    ],
)
def test_amd_code_objects_are_linked_and_whole(target, version, machine):
    kernel = build(library_call("__ocml_sin_f64", "double"), target)
    header = ELFFile(io.BytesIO(kernel.binary)).header
    assert (header.e_type, header.e_ident.EI_ABIVERSION + 2, header.e_flags & 0xFF) == (
        "ET_DYN",
        version,
        machine,
    )
    assert kernel.name + ".kd" in symbols(kernel)
    assert "SHN_UNDEF" not in symbols(kernel).values()


def test_modes_reach_the_code_object():
    assert b"gfx90a:sramecc+:xnack-" in build(store(1), "gfx90a:xnack-:sramecc+").binary


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_cubins(target):
    kernel = build(library_call("__nv_expf"), target, listings=True)
    assert kernel.name in symbols(kernel)
    assert "ex2.approx" in kernel.assembly


@pytest.mark.parametrize(("target", "machine"), [("cpu:x86-64-v4", "x64"), ("cpu:neoverse-v1", "AArch64")])
def test_cpu_objects(target, machine):
    assert ELFFile(io.BytesIO(build(store(1), target).binary)).get_machine_arch() == machine


def test_listings_do_not_change_the_binary():
    listed = build(store(77), "gfx942", listings=True)
    assert "store i32 77" in listed.llvm_ir and "global_store_dword" in listed.assembly
    assert listed.binary == build(store(77), "gfx942").binary


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("gfx942", "v_mfma"),
        ("gfx1104", "v_wmma"),
        ("gfx1010", "v_fma"),
        ("gfx900", "v_fma"),
        ("sm_80", "mma"),
    ],
)
def test_triton_kernels_that_differ_in_scalars_compile_once(target, instruction, caplog):
    caplog.set_level(logging.DEBUG, "hlocc.cache")
    a, b, unaligned = compile_kernels(
        [Product(64), Product(96), Product(65)], parse_target(target), listings=True
    )
    assert "3 requests, 0 hits, 2 compiled" in caplog.text
    assert a.binary == b.binary != unaligned.binary
    assert (a.grid, b.grid, b.scalars[0]) == ((2, 1, 1), (3, 1, 1), ("i", 96))
    assert a.name in symbols(a) and instruction in a.assembly


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("fmul float %x.1, f0x3F800000", "fmul float %x.1, 0x3FF0000000000000"),
        (
            "phi float [ -inf, %1 ], [ 5.000000e-01, %2 ]",
            "phi float [ 0xFFF0000000000000, %1 ], [ 0x3FE0000000000000, %2 ]",
        ),
        ("splat (bfloat +nan(0x3F)), half -2.0", "splat (bfloat 0xR7FFF), half 0xHC000"),
        ("float +qnan, float 1.000000e-01", "float 0x7FF8000000000000, float 0x3FB99999A0000000"),
        ('!{!"float 1.5", float 0x3FF0000000000000}', '!{!"float 1.5", float 0x3FF0000000000000}'),
    ],
)
def test_float_literals_of_a_newer_llvm(new, old):
    assert with_plain_literals(new) == old


def test_an_undefined_symbol_is_an_error():
    with pytest.raises(hlocc.Error, match="undefined symbols: nowhere"):
        build(Text("call void @nowhere()", "declare void @nowhere()"), "gfx942")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (Text("not llvm"), "rejects"),
        (replace(library_call("llvm.sin.f64", "double"), library_functions=()), "process ended"),
        (
            Text("store volatile i8 0, ptr addrspace(3) @x", "@x = addrspace(3) global [99999 x i8] undef"),
            "local memory",
        ),
    ],
)
def test_a_failure_of_llvm_names_the_kernel_and_spares_the_pool(spec, cause):
    with pytest.raises(hlocc.Error, match=f"(?s)kernel text_.*{cause}") as failure:
        compile_kernels([store(1), spec, store(2)], parse_target("gfx942"))
    assert failure.value.spec == spec
    assert build(store(3), "gfx942").binary


def test_device_libraries_can_be_moved_and_are_read_only_at_need(tmp_path, monkeypatch):
    target = parse_target("gfx942")
    before, real = fingerprint(target), find_tools(target).device_library
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", str(tmp_path))
    with pytest.raises(hlocc.Error, match="HIP_DEVICE_LIB_PATH"):
        build(store(1), "gfx942")
    (tmp_path / "ocml.bc").write_text("damaged")
    assert build(store(1), "gfx942").binary and fingerprint(target) != before
    with pytest.raises(hlocc.Error, match="not a device library"):
        build(library_call("__ocml_exp_f32"), "gfx942")
    (tmp_path / "amdgcn/bitcode").mkdir(parents=True)
    copy = shutil.copy(real, tmp_path / "amdgcn/bitcode")
    monkeypatch.delenv("HIP_DEVICE_LIB_PATH")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert find_tools(target).device_library == copy


def test_llvm_level_and_options_can_be_overridden(monkeypatch, capsys):
    optimized = build(store(1), "gfx942")
    monkeypatch.setenv("HLOCC_LLVM_OPTIONS", "-O0")
    assert build(store(1), "gfx942").binary != optimized.binary
    monkeypatch.setenv("HLOCC_LLVM_OPTIONS", "-print-after=amdgpu-isel")
    build(store(1), "gfx942")
    assert "GLOBAL_STORE_DWORD" in capsys.readouterr().err
    monkeypatch.setenv("HLOCC_LLVM_OPTIONS", "-O7")
    with pytest.raises(hlocc.Error, match="-O7"):
        build(store(1), "gfx942")


@pytest.mark.parametrize("variable", ["HLOCC_KEEP_TEMPFILES", "TF_ROCM_KEEP_XLA_TEMPFILES"])
def test_temporary_files_are_kept_on_request(variable, temp_folder, monkeypatch, capsys):
    build(store(1), "gfx942")
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr("tempfile.tempdir", str(temp_folder))
    build(store(1), "gfx942")
    (folder,) = temp_folder.iterdir()
    assert str(folder) in capsys.readouterr().err
    assert {path.suffix for path in folder.iterdir()} == {".ll", ".o", ".hsaco"}


def test_no_lane_of_a_vector_can_spill_into_another():
    """Triton 3.6 shifted an unused lane out of its promised range, and an attention's gradient lost 15 rows in 64."""
    scalar, floats = "%y = shl nuw nsw i32 %x, 4\n", "%g = fmul nnan <2 x float> %f, %f\n"
    given = "%b = shl nuw nsw <2 x i32> %a, <i32 31, i32 4>\n%c = zext nneg <2 x i16> %h to <2 x i64>\n"
    expected = "%b = shl <2 x i32> %a, <i32 31, i32 4>\n%c = zext <2 x i16> %h to <2 x i64>\n"
    assert without_poison_lanes(scalar + given + floats) == scalar + expected + floats
