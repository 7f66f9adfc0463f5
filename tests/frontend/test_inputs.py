"""Every form of input is read, and bad input gets a clear error and nothing worse."""

import bz2
import gzip
import io
import lzma
import random
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import hlocc
from hlocc import errors
from hlocc.frontend import limits, parse, read
from hlocc.interpreter import interpret
from hlocc.ir.printer import print_module
from hlocc.kernels import all_families

EXAMPLES = sorted(
    path for path in (Path(__file__).parents[2] / "examples").iterdir() if path.suffix in (".hlo", ".mlir")
)
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "latin-1 comment": lambda text: f"// café\n{text}".encode("latin-1"),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 ").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "colours": lambda text: re.sub(r"(f32|bf16)", "\x1b[1;32m\\1\x1b[0m", text).encode(),
    "pasted": lambda text: f"\ufeff\u200b```mlir\n{text}```\n".encode("utf-8-sig"),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_way_a_file_was_saved_does_not_matter(form, tmp_path):
    for example in EXAMPLES:
        (path := tmp_path / "program.dat").write_bytes(SAVED_AS[form](example.read_text()))
        assert print_module(read(path)) == print_module(read(example))
        assert print_module(read(io.BytesIO(path.read_bytes()))) == print_module(read(example))


@pytest.mark.parametrize("form", ["bytecode", pytest.param("export", marks=pytest.mark.slow), "proto"])
def test_the_binary_formats_of_jax(form):
    x, offsets = np.ones(40, np.float32), np.arange(40, dtype=np.float32)
    function = jax.jit(lambda x: 2 * x + jax.numpy.arange(40.0))
    if form == "proto":
        module = function.lower(x).compiler_ir("hlo").as_serialized_hlo_module_proto()
        length = bytes([len(module) & 0x7F | 0x80, len(module) >> 7])
        data = b"\n" + length + module  # an HloProto around it, as XLA dumps
    elif form == "bytecode":
        data = jax.export.export(function)(x).mlir_module_serialized
    else:
        data = bytes(jax.export.export(function, platforms=("cpu", "rocm"))(x).serialize())
    platform_index = [np.int32(0)] * form.startswith("export")
    np.testing.assert_array_equal(interpret(read(data), [*platform_index, x])[0], 2 + offsets)
    if form == "bytecode":
        with pytest.raises(errors.ParseError, match="JAX cannot read it"):
            read(data[:-40])


def mlir(body, result="tensor<2xf32>"):
    return f"func.func @main(%x: tensor<2xf32>) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


def hlo(body):
    return f"ENTRY main {{\nx = f32[2] parameter(0)\n{body}\n}}"


def call_chain(length, calls):
    lines = ["f0 { x = f32[] parameter(0) }"]
    for n in range(length):
        body = " ".join(f"x{k + 1} = f32[] call(x{k}), to_apply=f{n}" for k in range(calls))
        lines.append(f"f{n + 1} {{ x0 = f32[] parameter(0) {body} }}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (repr("HloModule m\n" + hlo("")), "inside a quoted string"),
        (" // nothing\n", "holds no program"),
        (hlo("y = f32[2] add(x x)"), r"bad:3:18: expected ',' or '\)', found 'x\)'"),
        (hlo("y = f32[2] add(x, x)")[:-6], "bad:3:.*truncated"),
        (hlo("y = f32[3] add(x, x)"), r"bad:3:1: add y: .*declared as f32\[3\], but the operands give f32\[2\]"),
        (hlo("y = f32[2] negate(z)\nz = f32[2] negate(y)"), "bad:3:19: z is not defined before this use.*cycle"),
        (hlo("y = f32[2] negate(q)"), "bad:3:19: q is not defined$"),
        (hlo("y = f32[2] frobnicate(x)"), "bad:3:1: frobnicate y: there is no such op"),
        (hlo("y = f32[2] reverse(x), dimension={0}"), "bad:3:1: .*dimension"),
        (hlo("y = f32[2] reverse(x)"), "dimensions is missing"),
        (hlo("y = f32[2] parameter(2)"), "numbered from 0"),
        (hlo("y = f32[2] constant({1, 2, 3})"), "has 3 element"),
        (hlo("y = u8[] constant(300)"), "not of type u8: 300"),
        (hlo("y = s8[] constant(200)"), "not of type s8: 200"),
        (hlo("y = f32[99] constant({...})"), "bad:3:1: .*xla_dump_large_constants.*--fill-constants"),
        (hlo("y = f32[4000000000,4000000000] parameter(1)"), "larger than the limit"),
        (hlo("y = " + "(" * 5000), "nest deeper than the limit"),
        (hlo("") + "\nHloModule second", "several modules"),
        (call_chain(100, 1), "nest deeper than the limit"),
        (call_chain(40, 2), "passes the limit of 10,000,000 instructions"),
        (mlir("%r = stablehlo.add %x, %q : tensor<2xf32>"), "bad:2:1: stablehlo.add: %q is not defined"),
        (mlir('%r = stablehlo.abs %x : tensor<3xf32> loc("m.py":4:2)'), r"bad:2:1: .*declared as .*from m.py:4:2"),
        (mlir("%r = stablehlo.abs %x : tensor<2xf32>", "tensor<f32>"), "bad:3:1: .*declared to return"),
        (mlir("%r = call @main(%x) : (tensor<2xf32>) -> tensor<2xf32>"), "calls itself"),
        (mlir("%r = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>"), "--fill-constants"),
        (mlir("%r = stablehlo.abs %x : tensor<2xf32>")[:-2], "truncated"),
    ],
    ids=lambda value: value[-30:],
)  # fmt: skip
def test_an_error_gives_the_place_and_the_cause(text, message):
    with pytest.raises(hlocc.Error, match=message):
        parse(text, "bad")


def test_what_is_out_of_scope_is_listed_at_once():
    text = hlo(
        'a = f32[?] custom-call(x), custom_call_target="mine"\nt = token[] after-all()\n'
        "b = (f32[2], token[]) infeed(t)"
    )
    with pytest.raises(errors.UnsupportedError) as caught:
        parse(text, custom_calls=frozenset(all_families().custom_calls))
    assert re.findall(r":(\d):\d+: (.*)", str(caught.value)) == [
        ("3", "the custom call mine"),
        ("3", "dynamic shapes without a bound"),
        ("5", "the op infeed"),
    ]
    text = mlir(
        '%a = stablehlo.custom_call @mine(%x) : (tensor<2xf32>) -> tensor<?xf32> loc("model.py":9:1)\n'
        "%r = stablehlo.uniform_quantize %x : (tensor<2xf32>) -> tensor<2x!quant.uniform<i8:f32, 1.0:0>>"
    )
    with pytest.raises(errors.UnsupportedError, match=r"(?s)mine \(from model.py:9:1\).*dynamic.*quantized"):
        parse(text, custom_calls=frozenset(all_families().custom_calls))


def test_filled_constants_are_the_same_each_time_and_not_zero():
    first, second = (
        interpret(parse("w = f32[8,8] constant({...})", fill_constants=True), [])[0] for _ in "12"
    )
    assert first.min() > 0 and len(set(first.flat)) > 32 and (first == second).all()


def test_a_giant_splat_is_never_made():
    kind = "tensor<1000000x1000000xf32>"
    assert parse(mlir(f"%r = stablehlo.constant dense<1.0> : {kind}", kind)).entry.root.operands[0].dims == ()


def test_wrong_kinds_of_source_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 1000)
    for source, message in [
        ("model.hlo", "pass a pathlib.Path"),
        (tmp_path, "is a folder"),
        (tmp_path / "absent", "No such file"),
        (jax.jit(abs), r"call \.lower"),
        (b"\x93NUMPY\x01\x00", "a NumPy array"),
        (bytes(range(1, 200)), "binary data"),
        (gzip.compress(b"HloModule m")[:-5], "damaged or truncated"),
        (gzip.compress(b" " * 5000), "larger than the limit"),
    ]:
        with pytest.raises(hlocc.Error, match=message):
            read(source)


def seeds():
    """The examples, and a program of many ops in each syntax."""

    def function(x, image):
        convolved = jax.lax.conv(image, image[:, :, :2], (2,), "SAME")
        pooled = jax.lax.reduce_window(x, 0.0, jax.lax.add, (2, 2), (1, 2), "SAME")
        updated = jax.lax.fori_loop(0, 2, lambda i, a: a.at[i].add(x[i, ::-1]), x)
        return convolved, pooled, jax.lax.cond(x[0, 0] > 0, jax.lax.sort, abs, updated), x[np.array([1, 0])]

    lowered = jax.jit(function).lower(np.ones((2, 3), np.float32), np.ones((1, 2, 5), np.float32))
    generic = lowered.compiler_ir().operation.get_asm(print_generic_op_form=True)
    return [*(path.read_text() for path in EXAMPLES), lowered.as_text(), generic, lowered.as_text("hlo")]


ODD_TOKENS = [
    "-1",
    "0",
    "1.5",
    "99999999999999999999",
    "{}",
    "[]",
    "()",
    '""',
    "true",
    "token",
    "tuple",
    "é",
    "\0",
]


def mutated(text, generator):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(generator.choice([1, 1, 2, 4])):
        place = generator.randrange(len(tokens))
        alike = [
            token
            for token in generator.choices(tokens, k=40)
            if token[:1].isdigit() == tokens[place][:1].isdigit()
        ]
        tokens[place : place + generator.choice([0, 1, 1, 1, 1, 3, 9])] = generator.choice(
            [[""], [generator.choice(ODD_TOKENS)], alike[:1], alike[:1], [tokens[place]] * 2]
        ) or [""]
    return "".join(tokens[: generator.randrange(len(tokens))] if generator.random() < 0.03 else tokens)


@pytest.mark.parametrize("rounds", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_mutated_program_is_read_or_refused(rounds):
    generator, accepted = random.Random(rounds), 0
    for seed in seeds():
        for _ in range(rounds):
            try:
                module = parse(mutated(seed, generator))
            except hlocc.Error:
                continue
            printed = print_module(module)
            assert print_module(parse(printed)) == printed
            accepted += 1
    assert accepted > rounds // 10
