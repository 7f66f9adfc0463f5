"""The StableHLO, CHLO and Shardy operations that the IR spells another way."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlocc
from hlocc.errors import UnsupportedError
from hlocc.frontend import parse, read
from hlocc.interpreter import interpret
from hlocc.ir.printer import print_module
from hlocc.ir.verifier import verify
from hlocc.passes.spmd import partition

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def evaluate(body, result, *arrays, arguments="%x: tensor<2x3xf32>", after=""):
    text = f"func.func @main({arguments}) -> {result} {{ {body}\n return %r : {result} }} {after}"
    return interpret(parse(text), arrays or [X])[0]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("%r = stablehlo.broadcast %x, sizes = [4] : (X) -> R", np.broadcast_to(X, (4, 2, 3))),
        ('%r = stablehlo.einsum %x, %x, config = "ij,kj->ki" : (X, X) -> R', X @ X.T),
        ("%t = mhlo.transpose %x, dims = [1, 0] : (X) -> tensor<3x2xf32>\n"
         "%r = stablehlo.dot %t, %x : (tensor<3x2xf32>, X) -> R", X.T @ X),
        ("%v = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>\n"
         "%r = chlo.broadcast_add %x, %v {broadcast_dimensions = array<i64: 0>} : (X, tensor<2xf32>) -> R",
         X + np.float32([[1], [2]])),
        ("%i = stablehlo.constant dense<[2, 0]> : I\n"
         '%r = "stablehlo.torch_index_select"(%x, %i) <{dim = 1 : i64, batch_dims = 0 : i64}> : (X, I) -> R',
         X[:, [2, 0]]),
        ("%a = stablehlo.constant dense<[1, 0]> : I\n%b = stablehlo.constant dense<[2, 3]> : I\n"
         "%c = stablehlo.constant dense<[1, 2]> : I\n"
         "%r = stablehlo.real_dynamic_slice %x, %a, %b, %c : (X, I, I, I) -> R", X[1:, ::2]),
        ("%z = stablehlo.constant dense<0.0> : S\n%k = stablehlo.constant dense<4.0> : S\n"
         "%r = stablehlo.reduce(%x init: %z) across dimensions = [1] : (X, S) -> R reducer(%a: S, %b: S) {\n"
         "%m = stablehlo.maximum %a, %b : S\n%c = stablehlo.minimum %m, %k : S\nstablehlo.return %c : S }",
         np.minimum(X.max(1), 4)),
        ("%z = stablehlo.constant dense<1.0> : tensor<2xf32>\n"
         "%r, %last = chlo.scan(%x) inits (%z) dimension=1 attributes {is_associative = true} {\n"
         "^bb0(%a: tensor<2xf32>, %b: tensor<2xf32>): %s = stablehlo.add %a, %b : tensor<2xf32>\n"
         "stablehlo.return %s, %s : tensor<2xf32>, tensor<2xf32> } : (X, tensor<2xf32>) -> (R, tensor<2xf32>)",
         1 + X.cumsum(1)),
        ('%r = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{replicated}"} : (X) -> R', X),
        ("%r = sdy.sharding_constraint %x <@mesh, [{}, {?}]> : R", X),
    ],
)  # fmt: skip
def test_rare_forms(body, expected):
    result = f"tensor<{''.join(f'{size}x' for size in expected.shape)}f32>"
    types = {"X": "tensor<2x3xf32>", "I": "tensor<2xi64>", "S": "tensor<f32>", "R": result}
    np.testing.assert_array_equal(
        evaluate(re.sub(r"\b[XISR]\b", lambda t: types[t[0]], body), result), expected
    )


@pytest.mark.parametrize(("name", "dtype"), [("i64", np.int64), ("ui64", np.uint64), ("i8", np.int8)])
def test_the_high_half_of_a_product(name, dtype):
    info, kind = np.iinfo(dtype), f"tensor<50x{name}>"
    x, y = np.random.default_rng(0).integers(info.min, info.max, (2, 50), dtype)
    body = f'%r = "chlo.mulhi"(%x, %y) : ({kind}, {kind}) -> {kind}'
    result = evaluate(body, kind, x, y, arguments=f"%x: {kind}, %y: {kind}")
    assert result.tolist() == [a * b >> info.bits for a, b in zip(x.tolist(), y.tolist())]


def test_constants_in_resources_and_packed_bits():
    blob = '{-# dialect_resources: { builtin: { w: "0x04000000' + X.tobytes().hex() + '" } } #-}'
    body = "%r = stablehlo.constant dense_resource<w> : tensor<2x3xf32>"
    np.testing.assert_array_equal(evaluate(body, "tensor<2x3xf32>", after=blob), X)
    bits = evaluate('%r = stablehlo.constant dense<"0x0502"> : tensor<10xi1>', "tensor<10xi1>")
    assert np.flatnonzero(bits).tolist() == [0, 2, 9]


def test_checks_carry_their_bounds():
    module = parse(
        """func.func @main(%x: tensor<f32>) {
          check.expect_almost_eq_const %x, dense<5.1> : tensor<f32> {tolerance = 0.1 : f64}
          stablehlo.custom_call @check.expect_close(%x, %x) : (tensor<f32>, tensor<f32>) -> ()
          return }"""
    )
    checks = [x for x in module.entry.instructions if x.has_side_effect()]
    assert [(x.op.target, json.loads(x.op.backend_config)) for x in checks] == [
        ("check.expect_almost_eq", {"tolerance": 0.1}),
        ("check.expect_close", {"min_ulp_difference": 0, "max_ulp_difference": 3}),
    ]


def test_a_donor_goes_to_the_first_free_result_like_it():
    module = parse(
        """func.func @main(%a: tensor<2xf32> {jax.buffer_donor = true}, %b: tensor<2xf32> {tf.aliasing_output = 1},
                           %c: tensor<i32>) -> (tensor<i32>, tensor<2xf32>, tensor<2xf32>) {
          return %c, %a, %b : tensor<i32>, tensor<2xf32>, tensor<2xf32> }"""
    )
    assert module.donations == {0: 2, 1: 1}


@pytest.mark.parametrize(("results", "index"), [(["%a", "%b"], 1), (["%b"], 0)])
def test_aliases_that_the_module_lists(results, index):
    types = ", ".join(["tensor<2xf32>"] * len(results))
    module = parse(
        f"""module attributes {{mhlo.input_output_alias = [{{output_index = array<i64: {index}>,
          alias = {{kind = "may_alias", parameter_index = array<i64>, parameter_number = 1 : i64}}}}]}} {{
          func.func @main(%a: tensor<2xf32>, %b: tensor<2xf32>) -> ({types}) {{
            return {", ".join(results)} : {types} }} }}"""
    )
    assert module.donations == {1: index}


def test_constants_that_jax_hoists_are_not_parameters():
    weights = np.random.default_rng(0).standard_normal((300, 200)).astype(np.float32)
    x = np.ones(300, np.float32)
    (result,) = interpret(read(jax.jit(lambda x: jnp.dot(x, weights)).lower(x)), [x])
    np.testing.assert_allclose(result, x @ weights, atol=1e-4)


MANUAL = """module attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @mesh = <["a"=2, "b"=2]>
  func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>})
      -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) {
    %r = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"a"}]>] out_shardings=[<@mesh, [{"a"}]>]
        manual_axes={"a", "b"} (%block: tensor<4xf32>) {
      %y = stablehlo.negate %block : tensor<4xf32>
      sdy.return %y : tensor<4xf32>
    } : (tensor<8xf32>) -> tensor<8xf32>
    return %r : tensor<8xf32> } }"""


def test_a_manual_computation_slices_and_gathers_unless_it_is_partitioned():
    with pytest.warns(UserWarning, match="sharded over 4 devices.*--partition"):
        [gather] = partition(parse(MANUAL)).entry.results
    assert (gather.dims, gather.op.replica_groups) == ((8,), ((0, 2), (1, 3)))
    entry = partition(parse(MANUAL, partition=True)).entry
    assert [(x.opcode, x.dims, list(x.operands)) for x in entry.results] == [
        ("negate", (4,), entry.parameters)
    ]


def test_stablehlos_own_tests_parse_and_print(corpus):
    refused = set()
    paths = [
        *corpus("stablehlo-interpret").glob("*.mlir"),
        *sorted(corpus("stablehlo-testdata").glob("*.mlir"))[::9],
    ]
    for path in (path for path in paths if path.stem != "probe"):  # probes belong to StableHLO's interpreter
        for text in re.split(r"(?m)^// -----$", path.read_text()):
            try:
                printed = print_module(parse(text, path.name))
            except UnsupportedError:
                refused.add(path.stem)
                continue
            verify(again := parse(printed))
            assert print_module(again) == printed, path.name
    assert refused == {"infeed", "quantized_ops", "send_recv"}


def test_spellings_that_only_people_write():
    text = """
    !number = bf16
    func.func private @elsewhere(tensor<f32>) -> tensor<f32>
    func.func private @unused(%x: tensor<?xf32>) { stablehlo.custom_call @unknown(%x) : (tensor<?xf32>) -> ()  return }
    func.func @start() -> (tensor<2xbf16>, tensor<3xbf16>) {
      %c = stablehlo.constant dense<[1.0, // -> the first
                                     2.0]> : tensor< 2 x !number >
      %pair:2 = stablehlo.optimization_barrier %c#0, %c : tensor<2xbf16>, tensor<2xbf16>
      %half = "chlo.constant_like"(%pair) {value = 0x3F00 : bf16} : (tensor<2xbf16>) -> tensor<2xbf16>
      %one = stablehlo.constant dense<1> : tensor<1xi32>
      %none = stablehlo.subtract %one, %one : tensor<1xi32>
      %zero = stablehlo.constant dense<0.0> : tensor<bf16>
      %padded = stablehlo.dynamic_pad %pair#1, %zero, %one, %none, %none
        : (tensor<2xbf16>, tensor<bf16>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xbf16>
      return %half, %padded : tensor<2xbf16>, tensor<3xbf16>
    }"""
    assert [x.tolist() for x in interpret(parse(text, custom_calls=()), [])] == [[0.5, 0.5], [0, 1, 2]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("linalg.generic ins(%a : tensor<f32>)", "does not support:\n  model:2:3: the op linalg.generic$"),
        ("stablehlo.twist %a, mode = <a -> b>", "does not support:\n  model:2:3: the op stablehlo.twist$"),
        ("stablehlo.abs %a, mode = <a -> b>", r"model:2:.* expected an attribute.*\(in stablehlo.abs\)"),
    ],
)
def test_an_op_whose_syntax_cannot_be_read_is_named(line, message):
    with pytest.raises(hlocc.Error, match=message):
        parse(f"func.func @main(%a: tensor<f32>) {{\n  %b = {line} : tensor<f32>\n  return }}", "model")
