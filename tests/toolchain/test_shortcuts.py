"""What makes a compile quicker must leave its result as it was."""

import socket

import jax
import jax.numpy as jnp
import pytest

from hlocc import driver, frontend, toolchain
from hlocc.dsl import LlvmSource
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain import jobs, nursery, samples
from hlocc.toolchain.llvm_backend import compile_llvm
from hlocc.toolchain.messages import send


def layers(x, weights):
    for w in weights:
        x = jnp.tanh(jax.nn.softmax(x @ x.T) @ x @ w)
    return x.sum(0)


def compilation(target):
    x = jax.ShapeDtypeStruct((256, 64), jnp.float32)
    lowered = jax.jit(layers).lower(x, [jax.ShapeDtypeStruct((64, 64), jnp.float32)] * 3)
    module = driver.read_module(frontend.load_source(lowered))
    return driver.Compilation(module, parse_target(target), Options(libraries=False))


def setting(target):
    return jobs.Setting(target, toolchain.find_tools(target), listings=True)


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
def test_products_and_attentions_start_first_and_no_kernel_starts_in_vain(target, monkeypatch):
    early = []
    monkeypatch.setattr(toolchain.KernelBatch, "start", lambda batch, specs: early.append(set(specs)))
    monkeypatch.setattr(toolchain.KernelBatch, "finish", lambda batch, specs: specs)
    monkeypatch.setattr(toolchain, "start_workers", lambda *_, **__: None)
    planned = compilation(target).kernels
    slow = {spec for spec in planned if "Attention" in type(spec).__name__ or "Gemm" in type(spec).__name__}
    assert len(slow) >= 2 and set().union(*early[:-2]) == slow and early[-2] == set(planned)


def test_a_plain_kernel_leaves_llvm_as_it_found_it():
    target = parse_target("cpu:x86-64-v3")
    specs = compilation(target.name).assignment.specs
    by_plainness = {spec.emit("k", target).is_plain: spec for spec in reversed(specs)}
    before, _, after = (
        jobs.build_kernel(by_plainness[x], "k", setting(target)) for x in (False, True, False)
    )
    assert before.binary == after.binary


def test_triton_s_shortcuts_keep_the_arithmetic(monkeypatch):
    from hlocc.toolchain import triton_backend

    def arithmetic(kernel):
        opcodes = (line.split()[0] for line in kernel.assembly.splitlines() if line.strip())
        return sorted(opcode for opcode in opcodes if ".f32" in opcode and not opcode.startswith("mov"))

    def in_full(source, backend, module, metadata):
        return triton_backend._stages(source, backend)[1]["llir"](module, metadata)

    target = parse_target("sm_80")
    spec = next(spec for spec in compilation(target.name).assignment.specs if spec.backend == "triton")
    quick = jobs.build_variant(spec, "k", setting(target))
    monkeypatch.setattr(triton_backend, "_lower_for_nvidia", in_full)
    assert arithmetic(quick) == arithmetic(jobs.build_variant(spec, "k", setting(target)))
    assert "ex2.approx.ftz.f32" in arithmetic(quick)


def test_chores_wait_for_a_pause_and_yield_to_a_job(monkeypatch):
    monkeypatch.setattr(nursery, "_IDLE_MILLISECONDS", 1)
    monkeypatch.setattr(nursery.gc, "freeze", lambda: None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        chores = [lambda: None, lambda: send(ours, "second"), lambda: 1 / 0]
        send(ours, "first")
        assert (nursery._receive_after_chores(theirs, chores), len(chores)) == ("first", 3)
        assert (nursery._receive_after_chores(theirs, chores), len(chores)) == ("second", 1)


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
def test_the_samples_that_spares_rehearse_on_compile(target):
    target = parse_target(target)
    specs = [samples.RowSums(), samples.SoftmaxProduct()] if target.is_gpu else [samples.RowSums()]
    assert all(kernel.binary for kernel in toolchain.compile_kernels(specs, target))


@pytest.mark.parametrize(("registers", "spills"), [(24, True), (128, False)])
def test_a_plain_kernel_that_spills_gets_all_of_llvm_s_passes(registers, spills):
    loads = [f"%x{n} = load volatile float, ptr addrspace(1) %p" for n in range(64)]
    stores = [f"store volatile float %x{n}, ptr addrspace(1) %p" for n in range(64)]
    header = f'define ptx_kernel void @k(ptr addrspace(1) %p) "nvvm.maxnreg"="{registers}" {{'
    source = LlvmSource("\n".join([header, *loads, *stores, "ret void", "}"]), (1, 1, 1))
    plain, full = (
        compile_llvm(source._replace(is_plain=x), "k", setting(parse_target("sm_90"))) for x in (True, False)
    )
    assert (plain.llvm_ir == full.llvm_ir) == spills
