"""Bounded dynamic shapes. At any size, a program must give what XLA gives for the same ops on static shapes."""

import re

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from support import TARGETS, device_of, normal

import hlocc
from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.ir.printer import print_module
from hlocc.ir.verifier import verify

ROWS, COLUMNS = 6, 4  # the bounds
SIZES = [(6, 4), (1, 1), (3, 2), (5, 3), (2, 4), (0, 3)]
PRELUDE = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  c = maximum(a, b) }
above { a = f32[] parameter(0)  b = f32[] parameter(1)  c = pred[] compare(a, b), direction=GT }
"""
# The padding of `x` is NaN.
ENTRY = """
ENTRY main {
  whole = f32[6,4] parameter(0)  rows = s32[] parameter(1)  columns = s32[] parameter(2)
  some = f32[<=6,4] set-dimension-size(whole, rows), dimensions={0}
  x = f32[<=6,<=4] set-dimension-size(some, columns), dimensions={1}
  zero = f32[] constant(0)  lowest = f32[] constant(-inf)  one = s32[] constant(1)
  v = f32[<=6] reduce(x, zero), dimensions={1}, to_apply=add
  BODY
}"""


def _grow(x):
    grown = x.sum(1)[:0]
    for _ in range(2):
        grown = jnp.concatenate([grown, x.sum(1)])
    return grown


def _window(x, start, combine, size, stride, padding):
    return lax.reduce_window(x, start, combine, size, stride, padding)


# The HLO, then the same function of the real elements.
CASES = {
    "sizes": ("n = s32[] get-dimension-size(x), dimensions={1}", lambda x: np.int32(x.shape[1])),
    "elementwise": (
        "b = f32[<=6,4] broadcast(v), dimensions={0}  y = f32[<=6,<=4] multiply(b, x)",
        lambda x: x * x.sum(1, keepdims=True),
    ),
    "a size of 1 is broadcast": (
        "first = f32[<=6,<=4] set-dimension-size(x, one), dimensions={1}  y = f32[<=6,<=4] subtract(first, x)",
        lambda x: x[:, :1] - x,
    ),
    "reduce": (
        "y = f32[] reduce(x, lowest), dimensions={0,1}, to_apply=max",
        lambda x: x.max(initial=-np.inf),
    ),
    "the initial value counts once": (
        "ten = f32[] constant(10)  y = f32[<=4] reduce(x, ten), dimensions={0}, to_apply=add",
        lambda x: x.sum(0) + 10,
    ),
    "transpose": ("y = f32[<=4,<=6] transpose(x), dimensions={1,0}", lambda x: x.T),
    "reverse": ("y = f32[<=6,<=4] reverse(x), dimensions={0,1}", lambda x: x[::-1, ::-1]),
    "slice": ("y = f32[<=3,<=3] slice(x), slice={[1:6:2], [0:3]}", lambda x: x[1::2, :3]),
    "dynamic-slice": (
        "y = f32[<=4,<=4] dynamic-slice(x, one, one), dynamic_slice_sizes={4,4}",
        lambda x: x[1:5],
    ),
    "dynamic-update-slice": (
        "z = f32[6] broadcast(zero), dimensions={}  y = f32[6] dynamic-update-slice(z, v, one)",
        lambda x: lax.dynamic_update_slice(jnp.zeros(6), x.sum(1), [1]),
    ),
    "a list takes the size of its items": (
        """none = s32[] constant(0)  room = f32[2,6] broadcast(zero), dimensions={}
        list = f32[2,<=6] set-dimension-size(room, none), dimensions={1}  item = f32[1,<=6] reshape(v)
        y = f32[2,<=6] dynamic-update-slice(list, item, one, none)""",
        lambda x: jnp.stack([jnp.zeros(len(x)), x.sum(1)]),
    ),
    "pad": (
        "y = f32[<=9,<=7] pad(x, lowest), padding=1_2x0_0_1",
        lambda x: lax.pad(x, -np.inf, [(1, 2, 0), (0, 0, 1)]),
    ),
    "concatenate": (
        "n = negate(x)  y = f32[<=6,<=12] concatenate(x, n, x), dimensions={1}",
        lambda x: jnp.concatenate([x, -x, x], 1),
    ),
    "flatten": ("y = f32[<=24] reshape(x)", lambda x: x.ravel()),
    "reshape": ("y = f32[1,<=6,1,<=4] reshape(x)", lambda x: x[None, :, None]),
    "a reshape moves the dynamic axis of a square": (
        "s = f32[<=4] slice(v), slice={[0:4]}  b = f32[<=4,4] broadcast(s), dimensions={0}  y = f32[4,<=4] reshape(b)",
        lambda x: jnp.repeat(x[:4].sum(1), 4).reshape(4, len(x[:4])),
    ),
    "dynamic-reshape": (
        "y = f32[<=4,<=6] dynamic-reshape(x, columns, rows)",
        lambda x: x.reshape(x.shape[::-1]),
    ),
    "dot": ("y = f32[<=4,<=4] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}", lambda x: x.T @ x),
    "batched dot with a static side": (
        "y = f32[<=6] dot(whole, x), lhs_batch_dims={0}, rhs_batch_dims={0}, "
        "lhs_contracting_dims={1}, rhs_contracting_dims={1}",
        lambda x: (x * x).sum(1),
    ),
    "sort": ("y = f32[<=6,<=4] sort(x), dimensions={0}, to_apply=above", lambda x: -jnp.sort(-x, 0)),
    "topk": (
        "y = (f32[<=6,<=2], s32[<=6,<=2]) topk(x), k=2, largest=true",
        lambda x: lax.top_k(x, min(2, x.shape[1])),
    ),
    "cumulative sum": (
        "y = f32[<=6] reduce-window(v, zero), window={size=6 pad=0_5}, to_apply=add",
        lambda x: lax.cumsum(x.sum(1), reverse=True),
    ),
    "pooling": (
        "y = f32[<=3,<=4] reduce-window(x, lowest), window={size=3x1 stride=2x1 pad=1_1x0_0}, to_apply=max",
        lambda x: _window(x, -np.inf, lax.max, (3, 1), (2, 1), [(1, 1), (0, 0)]),
    ),
    "convolution": (
        "image = f32[1,<=6,<=4] reshape(x)  kernel = f32[3,4,2] iota(), iota_dimension=0\n"
        "y = f32[1,<=6,2] convolution(image, kernel), window={size=3 pad=1_1}, dim_labels=b0f_0io->b0f",
        lambda x: lax.conv_general_dilated(
            x[None], lax.broadcasted_iota(x.dtype, (3, x.shape[1], 2), 0), [1], [(1, 1)], None, None,
            ("NHC", "HIO", "NHC"),
        ),
    ),
    "gather": (
        "a = abs(v)  i = s32[<=6] convert(a)  table = f32[9,2] iota(), iota_dimension=0\n"
        "y = f32[<=6,2] gather(table, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, "
        "index_vector_dim=1, slice_sizes={1,2}",
        lambda x: jnp.trunc(abs(x.sum(1)))[:, None] * jnp.ones(2),
    ),
    "scatter": (
        "a = abs(v)  i = u8[<=6] convert(a)  z = f32[9] broadcast(zero), dimensions={}  e = exponential(v)\n"
        "y = f32[9] scatter(z, i, e), inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, "
        "index_vector_dim=1, to_apply=add",
        lambda x: jnp.zeros(9).at[abs(x.sum(1)).astype(int)].add(jnp.exp(x.sum(1))),
    ),
    "loop whose state grows": (
        """start = s32[] constant(0)  room = f32[12] broadcast(zero), dimensions={}
        empty = f32[<=12] set-dimension-size(room, start), dimensions={0}
        state = (s32[], f32[<=12], f32[<=6]) tuple(start, empty, v)
        end = (s32[], f32[<=12], f32[<=6]) while(state), condition={
          s = (s32[], f32[<=12], f32[<=6]) parameter(0)  two = s32[] constant(2)
          go = pred[] compare(s#0, two), direction=LT
        }, body={
          s = (s32[], f32[<=12], f32[<=6]) parameter(0)  one = s32[] constant(1)  i = add(s#0, one)
          both = f32[<=18] concatenate(s#1, s#2), dimensions={0}  cut = f32[<=12] slice(both), slice={[0:12]}
          next = (s32[], f32[<=12], f32[<=6]) tuple(i, cut, s#2)
        }
        y = f32[<=12] get-tuple-element(end), index=1""",
        _grow,
    ),
    "loop whose state becomes dynamic": (
        """room = f32[6] broadcast(zero), dimensions={}  yes = pred[] constant(true)
        state = (pred[], f32[6], f32[<=6]) tuple(yes, room, v)
        end = (pred[], f32[<=6], f32[<=6]) while(state), condition={
          s = (pred[], f32[6], f32[<=6]) parameter(0)  go = pred[] get-tuple-element(s), index=0
        }, body={
          s = (pred[], f32[6], f32[<=6]) parameter(0)  no = not(s#0)  n = f32[<=6] negate(s#2)
          next = (pred[], f32[<=6], f32[<=6]) tuple(no, n, s#2)
        }
        y = f32[<=6] get-tuple-element(end), index=1""",
        lambda x: -x.sum(1),
    ),
    "branches, a call and a barrier": (
        """many = pred[] compare(columns, one), direction=GT  held = f32[<=6] opt-barrier(v)
        y = f32[<=6] conditional(many, held, zero), true_computation={
          a = f32[<=6] parameter(0)  b = f32[<=6] call(a), to_apply={ p = f32[<=6] parameter(0)  q = negate(p) }
        }, false_computation={ a = f32[] parameter(0)  b = f32[6] broadcast(a), dimensions={} }""",
        lambda x: -x.sum(1) if x.shape[1] > 1 else jnp.zeros(6),
    ),
    "PadToStatic and SliceToDynamic": (
        """p = (f32[6,4], s32[], s32[]) custom-call(x), custom_call_target="PadToStatic"
        t = f32[4,6] transpose(p#0), dimensions={1,0}
        y = f32[<=4,<=6] custom-call(t, p#2, p#1), custom_call_target="SliceToDynamic" """,
        lambda x: x.T,
    ),
}  # fmt: skip


def program(name):
    return PRELUDE + ENTRY.replace("BODY", CASES[name][0])


def assert_right(name, run, sizes):
    for rows, columns in sizes:
        x, whole = normal(rows, columns), np.full((ROWS, COLUMNS), np.nan, np.float32)
        whole[:rows, :columns] = x
        with jax.disable_jit():
            expected = jax.tree.leaves(CASES[name][1](x))
        for ours, theirs in zip(run(whole, np.int32(rows), np.int32(columns)), expected, strict=True):
            assert np.shape(ours) == theirs.shape, (rows, columns)
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def interpreted(text):
    module = parse(text, custom_calls=())
    verify(module)
    assert "<=" not in print_module(module)
    shapes = [x.shape for x in module.entry.parameters]
    return lambda *arrays: module.dynamic_axes.trimmed(
        interpret(module, module.dynamic_axes.padded(arrays, shapes))
    )


@pytest.mark.parametrize("name", CASES)
def test_an_op_ignores_the_padding(name):
    assert_right(name, interpreted(program(name)), SIZES[2:3])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("name", CASES)
def test_compiled_code_is_right_at_every_size(name, target):
    executable = hlocc.compile(
        program(name).replace("rhs_contracting", "operand_precision={highest,highest}, rhs_contracting"),
        target,
    )
    assert_right(name, lambda *arrays: executable(*arrays, device=device_of(target)), SIZES)


def test_a_size_out_of_range_is_clamped():
    run = interpreted(program("transpose"))
    assert [run(normal(6, 4), np.int32(n), np.int32(4))[0].shape[1] for n in (-3, 7)] == [0, 6]


def test_a_saved_program_takes_and_gives_arrays_of_their_real_sizes(tmp_path):
    text = "x = f32[2,<=5] parameter(0)  y = f32[2,<=10] concatenate(x, x), dimensions={1}"
    hlocc.compile(text, "cpu").save(tmp_path / "twice.hlx")
    executable = hlocc.load(tmp_path / "twice.hlx")
    assert [x.shape for x in executable.parameters + executable.results] == [(2, 5), (2, 10)]
    for size in (0, 3, 5):
        [y] = executable(x := normal(2, size))
        np.testing.assert_array_equal(y, np.tile(x, 2), strict=True)
    np.testing.assert_array_equal(executable(executable(normal(2, 1))[0])[0], np.tile(normal(2, 1), 4))
    for dims in ((2, 6), (1, 5), (2,)):
        with pytest.raises(
            hlocc.Error, match=re.escape(f"must be f32[2,<=5], but has the shape {list(dims)}")
        ):
            executable(normal(*dims))
    with pytest.raises(hlocc.Error, match="float64"):
        executable(np.ones((2, 3)))


def test_stablehlo():
    text = """
    #bounds = #stablehlo.bounds<?, 8>
    !row = tensor<?xf32, #mhlo.type_extensions<bounds = [8]>>
    !rows = tensor<2x?xf32, #bounds>
    func.func @main(%x: !row, %n: tensor<i32>) -> (!rows, !row, !row) {
      %two = stablehlo.constant dense<2> : tensor<1xi32>
      %one = stablehlo.constant dense<1> : tensor<1xi32>
      %count = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
      %dims = stablehlo.concatenate %two, %count, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
      %wide = stablehlo.dynamic_broadcast_in_dim %x, %dims, dims = [1] : (!row, tensor<2xi32>) -> !rows
      %iota = stablehlo.dynamic_iota %count, dim = 0 : (tensor<1xi32>) -> !row
      %tail = stablehlo.real_dynamic_slice %iota, %one, %count, %one
        : (!row, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> !row
      %size = stablehlo.get_dimension_size %x, dim = 0 : (!row) -> tensor<i32>
      %head = stablehlo.set_dimension_size %iota, %size, dim = 0 : (!row, tensor<i32>) -> !row
      return %wide, %tail, %head : !rows, !row, !row
    }"""
    for size, count in ((5, 5), (1, 3), (8, 8)):
        expected = np.broadcast_to(normal(size), (2, count)), np.arange(1, count), np.arange(size)
        for ours, theirs in zip(interpreted(text)(normal(size), np.int32(count)), expected, strict=True):
            assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = c64[<=4] fft(c64[<=4] x), fft_type=FFT, fft_length={4}", "fft y: axis 0 .* for a transform"),
        ("y = f32[<=3,<=3] cholesky(f32[<=3,<=3] x)", "cholesky y: axis 0 .* for a matrix"),
        ("y = f32[2,4] reshape(f32[<=8] x)", "several axes of the result could take the dynamic size"),
        ('y = f32[] custom-call(f32[<=8] x), custom_call_target="Qr"', "Qr y: an operand has a dynamic size"),
        ("y = f32[?] negate(f32[?] x)", "dynamic shapes without a bound"),
        (
            "y = f32[<=4] set-dimension-size(f32[4] x, f32[] n), dimensions={0}",
            "a size must be an s32 scalar",
        ),
        ("func.func @main(%x: tensor<?x?xf32, #stablehlo.bounds<4, ?>>) { return }", "without a bound"),
        (
            "func.func @main(%x: tensor<?x2xf32, #stablehlo.bounds<4>>) { return }",
            r"a bound or a \? for each axis",
        ),
    ],
)
def test_what_padding_cannot_do_is_an_error_with_its_place(text, message):
    with pytest.raises(hlocc.Error, match=f"(?s)model:1:.*{message}"):
        parse(text, "model")
