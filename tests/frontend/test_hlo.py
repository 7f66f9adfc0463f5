"""HLO text means what XLA and NumPy say, in every style of dump."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib import xla_client
from support import normal

from hlocc.errors import UnsupportedError
from hlocc.frontend import Source, parse, read
from hlocc.interpreter import interpret
from hlocc.ir import Location
from hlocc.ir.printer import print_module
from hlocc.passes.inline import inline


def evaluate(text, *arrays):
    return interpret(parse(text), arrays)


def many_ops(x, image, kernel):
    rows = lax.fori_loop(0, 3, lambda i, a: a.at[i].add(a[i + 1]), x)
    picked = lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, rows)[jnp.array([3, 0, 2])]
    convolved = lax.conv_general_dilated(image, kernel, (2, 1), ((1, 0), (2, 2)), rhs_dilation=(1, 2))
    pooled = jax.grad(lambda a: lax.reduce_window(a, -np.inf, lax.max, (2, 2), (2, 1), "SAME").sum())(x)
    padded = lax.pad(x, 1.0, ((1, -1, 1), (0, 2, 0)))[::2, ::-1]
    spectrum = abs(jnp.fft.rfft(x))
    product = jnp.einsum("ij,kj->ki", x, picked, precision="highest")
    return convolved, pooled, padded, spectrum, product, jnp.argsort(x), *lax.top_k(x, 2), jnp.cumsum(x, 1)


ARGUMENTS = normal(4, 6), normal(2, 3, 7, 6), normal(4, 3, 2, 3)


@pytest.fixture(scope="module")
def lowered():
    return jax.jit(many_ops).lower(*ARGUMENTS)


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("style", ["stablehlo", "generic", "short", "long", "optimized", "printed"])
def test_every_style_of_one_program_agrees_with_xla(lowered, style):
    text = {
        "stablehlo": lambda: lowered.as_text(debug_info=True),
        "generic": lambda: lowered.compiler_ir().operation.get_asm(print_generic_op_form=True),
        "short": lambda: lowered.as_text("hlo"),
        "long": lambda: lowered.compiler_ir("hlo").as_hlo_module().to_string(),
        "optimized": lambda: lowered.compile().as_text(),
        "printed": lambda: print_module(read(lowered)),
    }[style]()
    assert_close(evaluate(text, *ARGUMENTS), lowered.compile()(*ARGUMENTS))


def test_xla_reads_what_the_printer_writes(lowered):
    ours = print_module(parse(lowered.as_text("hlo")), locations=True)
    theirs = getattr(xla_client, "hlo", xla_client._xla).hlo_module_from_text(ours).to_string()
    assert_close(evaluate(theirs, *ARGUMENTS), lowered.compile()(*ARGUMENTS))


def test_locations_lead_to_the_python_line(lowered):
    line = many_ops.__code__.co_firstlineno + 3
    for text in (lowered.as_text(debug_info=True), lowered.as_text("hlo", debug_info=True)):
        (convolution,) = [x for x in parse(text).entry.instructions if x.opcode == "convolution"]
        assert convolution.location[:2] == (__file__, line)


def test_a_library_function_takes_the_line_of_each_call():
    def twice(x):
        y = jax.nn.softplus(x)
        return jax.nn.softplus(y)

    module, first = read(jax.jit(twice).lower(normal(3))), twice.__code__.co_firstlineno
    inline(module)
    assert [x.location.line - first for x in module.entry.instructions if x.opcode == "exponential"] == [1, 2]


def test_an_old_dump_with_signatures_and_typed_operands():
    module = parse(
        """HloModule old.1, is_scheduled=true
        %sum (x: f32[], y: f32[]) -> f32[] { %x = f32[] parameter(0) %y = f32[] parameter(1)
          ROOT %add.1 = f32[] add(f32[] %x, /*index=1*/ f32[] %y) }
        ENTRY %main (p: (f32[2,3], s32[2])) -> f32[2]{0} {
          %p = (f32[2,3]{1,0}, s32[2]{0}) parameter(0), sharding={{maximal device=0}, {maximal device=0}}
          %a = f32[2,3]{1,0:T(8,128)} get-tuple-element((f32[2,3]{1,0}, s32[2]{0}) %p), index=0
          %starts = s32[2]{0} get-tuple-element(%p), index=1
          %b = f32[2,2]{1,0} dynamic-slice(%a, %starts), dynamic_slice_sizes={2,2}
          ROOT %r = f32[2]{0} reduce(%b, f32[] constant(0)), dimensions={1}, to_apply=%sum,
            metadata={op_name="a, {b" source_file="dir/m\\303\\251.py" source_line=7}
        }"""
    )
    x = normal(2, 3)
    assert_close(interpret(module, [x, np.int32([0, 1])]), [x[:, 1:].sum(1)])
    assert module.entry.root.location == Location("dir/mé.py", 7, op_name="a, {b")


def test_an_element_of_a_tuple_may_be_written_in_place_and_keeps_its_layout():
    text = "p = (s32[], (f32[2,3]{0,1})) parameter(0)\ny = f32[6] bitcast(f32[2,3]{0,1} %p#1#0)"
    assert_close(evaluate(text, np.int32(0), normal(2, 3)), [normal(2, 3).T.ravel()])


DUMP = """
import jax, numpy as np
def looped(x):
    return jax.lax.fori_loop(0, 3, lambda i, a: a.T * 2 + i, x)
np.save("expected.npy", jax.jit(looped)(np.arange(9, dtype=np.float32).reshape(3, 3)))
"""


def test_the_files_that_xla_dumps(tmp_path):
    environment = os.environ | {"XLA_FLAGS": "--xla_dump_to=dump", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", DUMP], cwd=tmp_path, env=environment, check=True)
    paths = list(tmp_path.glob("dump/*looped*_optimizations.txt"))
    assert len(paths) == 2
    for path in paths:
        results = interpret(read(path), [np.arange(9, dtype=np.float32).reshape(3, 3)])
        assert_close(results, [np.load(tmp_path / "expected.npy")])


def test_a_snippet_needs_no_module_and_no_computation():
    assert_close(evaluate("y = f32[3] negate(f32[3] x)\nz = add(y, y)", normal(3)), [-2 * normal(3)])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("{2,1,0}", "f32[4,2,3]{0,2,1}", lambda x: x.transpose(2, 0, 1)),
        ("{0,2,1}", "f32[24]{0}", lambda x: x.transpose(1, 2, 0).ravel()),
        ("{1,0,2}", "f32[6,4]{0,1}", lambda x: x.transpose(2, 0, 1).reshape(4, 6).T),
        ("{0,1,2}", "s32[4,6]", lambda x: x.T.copy().view(np.int32).reshape(4, 6)),
        ("{2,1,0}", "u8[96]", lambda x: x.view(np.uint8).ravel()),
        ("{2,1,0}", "u64[12]", lambda x: x.view(np.uint64).ravel()),
    ],
)
def test_a_bitcast_keeps_the_order_in_memory(before, after, expected):
    x = normal(2, 3, 4)
    (result,) = evaluate(f"x = f32[2,3,4]{before} parameter(0)\ny = {after} bitcast(x)", x)
    np.testing.assert_array_equal(result, expected(x))


def test_asynchronous_pairs_are_their_plain_ops():
    module = parse(
        """work { x = f32[2] parameter(0)  ROOT y = f32[2] negate(x) }
        ENTRY main {
          x = f32[2] parameter(0)
          a = ((f32[2]), f32[2], u32[]) async-start(x), calls=work
          b = ((f32[2]), f32[2], u32[]) async-update(a)
          c = f32[2] async-done(b)
          d = (f32[2], f32[2], u32[]) copy-start(c)
          e = f32[2] copy-done(d)
          f = (f32[2], f32[4]) all-gather-start(e), dimensions={0}, replica_groups=[2,2]<=[2,2]T(1,0)
          ROOT g = f32[4] all-gather-done(f)
        }"""
    )
    assert [x.opcode for x in module.entry.instructions] == ["parameter", "call", "copy", "all-gather"]
    assert module.entry.root.op.replica_groups == ((0, 2), (1, 3))


def test_aliases_and_donors_count_flat_arrays():
    module = parse(
        """HloModule m, input_output_alias={ {1}: (0, {1}, may-alias) }, buffer_donor={ (1, {}) }
        ENTRY main { p = (f32[2], s32[2]) parameter(0)  x = f32[3] parameter(1)
          i = s32[2] get-tuple-element(p), index=1
          ROOT t = (f32[3], s32[2]) tuple(x, i) }"""
    )
    assert module.donations == {1: 1, 2: 0} == parse(print_module(module)).donations


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3fn", "f8e5m2fnuz", "f32", "f64", "c64", "s4", "u64"])
def test_constants_survive_printing_bit_for_bit(dtype):
    module = parse(f"c = {dtype}[2,256] parameter(0)")
    root, random = module.entry.root, np.random.default_rng(0)
    data = random.integers(0, 256 if root.dtype.bits >= 8 else 16, root.shape.nbytes, np.uint8)
    values = data.view(root.dtype.numpy).reshape(root.dims)
    (result,) = evaluate(print_module(read(Source(print_module(module), "constant.hlo", (values,)))))
    assert result.tobytes() == values.tobytes()


@pytest.mark.parametrize("associative", ["true", "false"])
def test_xlas_scan_runs_from_its_carry(associative):
    x, start = normal(3, 5), normal(3)
    results = evaluate(
        f"""body {{ x = f32[3] parameter(0)  c = f32[3] parameter(1)  s = f32[3] add(x, c)
          ROOT t = (f32[3], f32[3]) tuple(s, s) }}
        ENTRY main {{ x = f32[3,5] parameter(0)  c = f32[3] parameter(1)
          ROOT r = (f32[3,5], f32[3]) scan(x, c), dimensions={{1}}, num_carries=1, is_reverse=true,
            is_associative={associative}, to_apply=body }}""",
        x,
        start,
    )
    assert_close(results, [x[:, ::-1].cumsum(1)[:, ::-1] + start[:, None], x.sum(1) + start])


def library_call(target, result, operands, attributes):
    shapes = [f"f32{list(x.shape)} p{number}" for number, x in enumerate(operands)]
    text = f'r = {result} custom-call({", ".join(shapes)}), custom_call_target="{target}", {attributes}'
    return evaluate(text, *operands)


def test_a_cublas_call_is_a_dot_with_its_epilogue():
    a, b, c, bias = normal(4, 6), normal(5, 6), normal(4, 5), normal(4)
    numbers = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["1"]}
    config = {"alpha_real": 2, "beta": 1, "dot_dimension_numbers": numbers, "epilogue": "BIAS_GELU_AUX"}
    result = "(f32[4,5]{0,1}, f32[4,5]{0,1}, s8[16])"
    inner = 2 * a @ b.T + c + bias[:, None]  # the result is column-major, so the bias runs down its columns
    for written in (json.dumps({"gemm_backend_config": config}), json.dumps(json.dumps(config))):
        results = library_call("__cublas$lt$matmul", result, [a, b, c, bias], f"backend_config={written}")
        assert_close(results, [jax.nn.gelu(inner), inner, np.zeros(16)])


def test_solver_and_sort_calls_are_their_ops():
    a, b, keys = normal(4, 4) + 5 * np.eye(4, dtype=np.float32), normal(4, 2), normal(9)
    config = 'backend_config={"left_side":true,"lower":true,"transpose_a":"TRANSPOSE"}'
    solved = library_call("__cublas$triangularSolve", "(f32[4,2], s8[0])", [a, b], config)[0]
    factor = library_call("__cusolver$cholesky", "(f32[4,4], f32[8], s32[])", [a @ a.T], config)[0]
    config = 'backend_config={"descending":true}'
    ordered = library_call("__cub$DeviceRadixSort", "(f32[9], f32[9], u8[1])", [keys, -keys], config)[:2]
    assert_close([np.tril(a).T @ solved, np.tril(factor)], [b, np.linalg.cholesky(a @ a.T)])
    assert_close(ordered, [np.sort(keys)[::-1], np.sort(-keys)])
    config = "backend_config={descending = false, batch_size = 1 : i64}"
    ordered = library_call("xla.gpu.ext.cub_sort_pairs", "(f32[9], f32[9], u8[1])", [keys, -keys], config)[:2]
    assert_close(ordered, [np.sort(keys), -np.sort(keys)])


@pytest.mark.parametrize("groups", [1, 2])
def test_cudnn_calls_are_a_convolution_and_its_gradients(groups):
    def forward(x, w):
        numbers = ("NHWC", "OHWI", "NCHW")
        return lax.conv_general_dilated(x, w, (2, 1), ((1, 1), (0, 2)), None, (1, 2), numbers, groups)

    image, kernel, bias = normal(2, 8, 7, 4), normal(6, 3, 2, 4 // groups), normal(6)
    output, transposed = jax.vjp(forward, image, kernel)
    gradient = normal(*output.shape)
    attributes = (
        "window={size=3x2 stride=2x1 pad=1_1x0_2 rhs_dilate=1x2}, dim_labels=b01f_o01i->bf01, "
        f"feature_group_count={groups}"
    )
    fused = ', backend_config={"cudnn_conv_backend_config":{"activation_mode":"kRelu","conv_result_scale":2}}'
    for kind, operands, expected, config in [
        ("Forward", [image, kernel], output, ""),
        (
            "BiasActivationForward",
            [image, kernel, bias],
            jax.nn.relu(2 * output + bias[:, None, None]),
            fused,
        ),
        ("BackwardInput", [gradient, kernel], transposed(gradient)[0], ""),
        ("BackwardFilter", [image, gradient], transposed(gradient)[1], ""),
    ]:
        result = f"(f32{list(expected.shape)}, u8[0])"
        assert_close(
            library_call(f"__cudnn$conv{kind}", result, operands, attributes + config)[:1], [expected]
        )


def test_a_long_chain_needs_no_recursion():
    lines = ["x0 = f32[] parameter(0)", *(f"x{n + 1} = f32[] negate(x{n})" for n in range(20_000))]
    assert print_module(parse("\n".join(lines))).count("negate") == 20_000


def assert_round_trips(path):
    printed = print_module(read(path, fill_constants=True, verify=False), locations=True)
    assert print_module(parse(printed, verify=False), locations=True) == printed, path.name


def test_xlas_own_files_print_to_text_that_reads_back_the_same(corpus):
    paths = sorted(corpus("xla-hlo").glob("*.hlo"))
    assert len(paths) > 300
    for path in paths:
        assert_round_trips(path)


@pytest.mark.slow
def test_whole_models_are_valid_and_read_back_the_same(corpus):
    for path in sorted(corpus("xla-models").glob("*.hlo")):
        read(path, fill_constants=True)
        assert_round_trips(path)


def test_a_constant_without_braces_sets_only_the_first_element_as_in_xla():
    np.testing.assert_array_equal(evaluate("c = f32[2,2] constant(3)")[0], [[3, 0], [0, 0]])


def test_only_what_the_entry_calls_can_be_out_of_scope():
    text = """
    inner { x = f32[?] parameter(0)  y = f32[] custom-call(x), custom_call_target="unknown" }
    outer { x = f32[?] parameter(0)  y = f32[] call(x), to_apply=inner }
    ENTRY main { one = f32[] constant(1)  LAST }"""
    assert interpret(parse(text.replace("LAST", ""), custom_calls=()), []) == [1]
    with pytest.raises(UnsupportedError, match=r"(?s)2:17: dynamic shapes.*the custom call unknown"):
        parse(
            text.replace("LAST", "x = f32[4] parameter(0)  y = f32[] call(x), to_apply=outer"),
            custom_calls=(),
        )


def test_onednn_layer_norm():
    config = json.dumps({"onednn_layer_norm_config": {"epsilon_typecast": 0x3F000000}})
    text = f"""y = f32[3,5] custom-call(f32[3,5] x, f32[5] scale, f32[5] shift),
      custom_call_target="__onednn$layernorm", backend_config={config}"""
    x, scale, shift = normal(3, 5), normal(5), normal(5)[::-1]
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.5) * scale + shift
    assert_close(evaluate(text, x, scale, shift), [expected])


def test_stochastic_convert():
    x = np.array([1.25, 1.25, -1.25, -1.25, 3, 300.5, -np.inf, np.nan], np.float32)
    random = np.array([2**30 - 1, 2**30, 2**30 - 1, 2**30, 0, 0, 0, 0], np.uint32)
    [y] = evaluate("y = s8[8] stochastic-convert(f32[8] x, u32[8] random)", x, random)
    assert y.tolist() == [2, 1, -2, -1, 3, 127, -128, 0]


def test_ops_for_dynamic_shapes_whose_results_are_static():
    text = """x = f32[4] parameter(0)  two = s32[] constant(2)  y = f32[2,2] dynamic-reshape(x, two, two)
      z = f32[2,2] set-dimension-size(y, two), dimensions={0}"""
    assert_close(evaluate(text, normal(4)), [normal(4).reshape(2, 2)])


def test_random_bits_without_the_next_state():
    state = np.array([1, 2], np.uint64)
    text = "bits = RESULT rng-bit-generator(u64[2] state), algorithm=rng_philox"
    alone, both = (evaluate(text.replace("RESULT", shape), state) for shape in ("u32[5]", "(u64[2], u32[5])"))
    np.testing.assert_array_equal(alone[0], both[1])
