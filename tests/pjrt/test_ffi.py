"""`jax.ffi` handlers, built by a C++ compiler against jaxlib's headers."""

import ctypes
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

jax = pytest.importorskip("jax")

ON_CPU = os.environ.get("HLOCC_TARGET", "cpu") == "cpu"
on_cpu = pytest.mark.skipif(not ON_CPU, reason="the handler is for the CPU")
pytestmark = pytest.mark.usefixtures("library", "plugin")

GRID = np.arange(24, dtype=np.float32).reshape(4, 6) / 8
FACTS = jax.ShapeDtypeStruct((5,), np.int32)


@pytest.fixture(scope="module")
def library(tmp_path_factory, devices):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    path, source = tmp_path_factory.mktemp("ffi") / "handlers.so", Path(__file__).with_name("ffi_handlers.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(["c++", *flags, source, "-o", path, "-ldl"], check=True)
    library, capsule = ctypes.CDLL(path), jax.ffi.pycapsule
    for name in ("polynomial", "add_places", "increment", "record", "ordered"):
        jax.ffi.register_ffi_target(name, capsule(library[name]))
    jax.ffi.register_ffi_target("swap", capsule(library.swap_on_cpu))
    for platform in ("CUDA", "ROCM"):
        jax.ffi.register_ffi_target("swap", capsule(library.swap_on_gpu), platform)
    library.counter_id.restype = library.counter_type.restype = ctypes.c_void_p
    counter = {"type_id": capsule(library.counter_id()), "type_info": capsule(library.counter_type())}
    jax.ffi.register_ffi_type("counter", counter)
    stages = {"instantiate": capsule(library.make_counter), "execute": capsule(library.count)}
    jax.ffi.register_ffi_target("count", stages)
    return library


def polynomial(x, terms=(2, 0, -1)):
    return jax.ffi.ffi_call("polynomial", [jax.typeof(x), FACTS])(
        x,
        terms=np.float32(terms),
        scale=0.25,
        negates=True,
        label=b'"a\\\n\xff',
        range={"low": -3, "high": np.uint8(200)},
    )


def on_xla(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arguments)


@on_cpu
def test_attributes_of_every_kind(plugin):
    values, facts = jax.jit(polynomial)(GRID)
    assert values.device == plugin
    np.testing.assert_array_equal(values, -(2 * GRID**2 - 1) / 4)
    assert facts.tolist() == [5, 255, -3, 200, 6]


@on_cpu
def test_a_handlers_error_is_an_exception():
    with pytest.raises(jax.errors.JaxRuntimeError, match="polynomial failed: a polynomial needs terms"):
        polynomial(GRID, terms=())
    with pytest.raises(jax.errors.JaxRuntimeError, match="Wrong buffer dtype"):
        polynomial(GRID.astype(np.int32))


@on_cpu
def test_layouts_and_complex_numbers_agree_with_xla():
    x = (GRID * (1 + 2j)).reshape(2, 3, 4)
    layouts = {"input_layouts": [(1, 2, 0)], "output_layouts": (2, 0, 1)}
    call = jax.ffi.ffi_call("add_places", jax.typeof(x), **layouts)
    np.testing.assert_array_equal(jax.jit(call)(x), on_xla(call, x))


@on_cpu
def test_a_handler_that_works_in_place_on_another_thread():
    call = partial(jax.ffi.ffi_call, "increment", jax.typeof(GRID[0]))
    step = call(input_output_aliases={0: 0})
    last, earlier = jax.jit(lambda x: jax.lax.scan(lambda x, _: (step(x), x), x, length=40))(GRID[0])
    np.testing.assert_array_equal(last, GRID[0] + [40, 0, 0, 0, 0, 0])
    np.testing.assert_array_equal(earlier[:, 0], np.arange(40))
    with pytest.raises(jax.errors.JaxRuntimeError, match="not in place"):
        call()(GRID[0])


@on_cpu
def test_state_lasts_from_call_to_call():
    count = jax.jit(lambda: jax.ffi.ffi_call("count", jax.typeof(np.int32(0)))(start=np.int32(5)))
    assert [int(count()) for _ in range(3)] == [5, 6, 7]


@on_cpu
def test_a_call_without_results_runs_for_its_effect(library):
    record = jax.ffi.ffi_call("record", (), has_side_effect=True)
    jax.jit(lambda x: jax.lax.scan(lambda _, row: (record(row) or None, None), None, x))(GRID)
    jax.effects_barrier()
    assert ctypes.c_float.in_dll(library, "recorded").value == GRID[:, 0].sum()


@on_cpu
def test_tokens():
    token, x = jax.lax.create_token, np.float32(3)
    call = jax.jit(lambda x: jax.ffi.ffi_call("ordered", [jax.typeof(token()), jax.typeof(x)])(token(), x)[1])
    assert call(x) == -3


def test_a_handler_between_kernels_with_scratch_memory():
    swap = jax.ffi.ffi_call("swap", jax.typeof(GRID))
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: swap(x + 1) * 2, x))
    for x in (GRID, -GRID, GRID + 1):
        np.testing.assert_array_equal(function(x), np.roll(x, 2, 0) * 8 + 14)


def test_a_primitive_with_rules_only_for_the_usual_platforms():
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    swap = Primitive("swap_halves")
    swap.def_abstract_eval(lambda x: x)
    for platform in ("cpu", "cuda", "rocm"):
        mlir.register_lowering(swap, jax.ffi.ffi_lowering("swap"), platform)
    np.testing.assert_array_equal(jax.jit(swap.bind)(GRID), np.roll(GRID, 2, 0))


def test_handlers_that_were_registered_before_the_back_end_started(library, run_script):
    output = run_script(
        f"""
        import ctypes
        library = ctypes.CDLL({str(library._name)!r})
        jax.ffi.register_ffi_target("swap", jax.ffi.pycapsule(library.swap_on_cpu))
        for platform in ("CUDA", "ROCM"):
            jax.ffi.register_ffi_target("swap", jax.ffi.pycapsule(library.swap_on_gpu), platform)
        x = jnp.arange(4.0)
        print(jax.ffi.ffi_call("swap", x)(x))
        """
    )
    assert output == "[2. 3. 0. 1.]\n"
