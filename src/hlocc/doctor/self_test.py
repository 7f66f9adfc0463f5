"""One small program for each kind of kernel, checked against the reference interpreter."""

import numpy as np

from hlocc import api, driver, frontend
from hlocc.interpreter import interpret
from hlocc.ir import Module, Shape, dtypes
from hlocc.targets import Target

_RUNS = 3  # launched one by one, captured, replayed
_TOLERANCES = {dtypes.F64: 1e-10, dtypes.F32: 1e-4}  # relative L2 error
_NARROW_TOLERANCE = 2e-2
_INTEGER_RANGE = 37

_HELPERS = """HloModule self_test
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
larger { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
more {
  s = (s32[], f32[300,500]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  one = s32[] constant(1)  ROOT c = pred[] compare(i, one), direction=GT
}
step {
  s = (s32[], f32[300,500]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  x = f32[300,500] get-tuple-element(s), index=1  two = s32[] constant(2)  j = s32[] divide(i, two)
  r = f32[300,500] reverse(x), dimensions={0}  y = f32[300,500] add(x, r)
  ROOT t = (s32[], f32[300,500]) tuple(j, y)
}
"""
_DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
_BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}"


def attention(heads: int, tokens: int, depth: int) -> str:
    """The body of an entry computation."""
    rows, scores = f"f32[{heads},{tokens}]", f"[{heads},{tokens},{tokens}]"
    vectors = f"bf16[{heads},{tokens},{depth}]"
    return f"""q = {vectors} parameter(0)  k = {vectors} parameter(1)
        v = {vectors} parameter(2)  z = f32[] constant(0)  low = f32[] constant(-inf)
        s = f32{scores} dot(q, k), {_BATCHED}, rhs_contracting_dims={{2}}
        m = {rows} reduce(s, low), dimensions={{2}}, to_apply=larger
        mb = f32{scores} broadcast(m), dimensions={{0,1}}
        c = f32{scores} subtract(s, mb)  e = f32{scores} exponential(c)
        n = {rows} reduce(e, z), dimensions={{2}}, to_apply=sum
        nb = f32{scores} broadcast(n), dimensions={{0,1}}
        p = f32{scores} divide(e, nb)  h = bf16{scores} convert(p)
        ROOT o = {vectors} dot(h, v), {_BATCHED}, rhs_contracting_dims={{1}}"""


# Each is the body of an entry computation.
CASES = {
    "elementwise": """x = f32[1009] parameter(0)  e = f32[1009] exponential(x)  s = f32[1009] sine(e)
        ROOT t = f32[1009] tanh(s)""",
    "f64 math": "x = f64[257] parameter(0)  e = f64[257] exponential(x)  ROOT d = f64[257] divide(x, e)",
    "row reduction": """x = f32[37,1000] parameter(0)  z = f32[] constant(0)
        ROOT r = f32[37] reduce(x, z), dimensions={1}, to_apply=sum""",
    "column reduction": """x = f32[1000,70] parameter(0)  z = f32[] constant(-inf)
        ROOT r = f32[70] reduce(x, z), dimensions={0}, to_apply=larger""",
    "transpose": "x = bf16[130,200] parameter(0)  ROOT t = bf16[200,130] transpose(x), dimensions={1,0}",
    "gather": """x = f32[37,20] parameter(0)  i = s32[100,1] parameter(1)
        ROOT g = f32[100,20] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=1, slice_sizes={1,20}""",
    "atomic scatter": """x = f32[37,20] parameter(0)  i = s32[100,1] parameter(1)  u = f32[100,20] parameter(2)
        ROOT s = f32[37,20] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={0},
            scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum""",
    "sort": "x = f32[3,700] parameter(0)  ROOT s = f32[3,700] sort(x), dimensions={1}, to_apply=less",
    "top-k": "x = f32[3,700] parameter(0)  ROOT t = (f32[3,5], s32[3,5]) topk(x), k=5, largest=true",
    "scan": """x = f32[3,700] parameter(0)  z = f32[] constant(0)
        ROOT s = f32[3,700] reduce-window(x, z), window={size=1x700 pad=0_0x699_0}, to_apply=sum""",
    "f32 matmul": f"""a = f32[70,90] parameter(0)  b = f32[90,50] parameter(1)
        ROOT d = f32[70,50] dot(a, b), {_DOT}, operand_precision={{highest,highest}}""",
    "f16 matmul": f"""a = f16[160,96] parameter(0)  b = f16[96,144] parameter(1)
        ROOT d = f16[160,144] dot(a, b), {_DOT}""",
    "matrix times vector": f"""a = bf16[1,512] parameter(0)  b = bf16[512,200] parameter(1)
        ROOT d = bf16[1,200] dot(a, b), {_DOT}""",
    "convolution": """x = f16[2,12,12,32] parameter(0)  w = f16[3,3,32,32] parameter(1)
        ROOT c = f16[2,12,12,32] convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f""",
    "attention": attention(2, 256, 32),
    "loop": """i = s32[] parameter(0)  x = f32[300,500] parameter(1)  t = (s32[], f32[300,500]) tuple(i, x)
        ROOT w = (s32[], f32[300,500]) while(t), condition=more, body=step""",
}


def check(body: str, target: Target) -> str | None:
    """What is wrong, if anything. On a GPU, it tries generated kernels and then the vendor's libraries."""
    text = module_text(body)
    module = frontend.parse(text)
    arrays = random_arguments(module)
    expected = interpret(module, arrays)
    for libraries in dict.fromkeys((False, driver.resolve_options(target).libraries)):
        executable = api.compile(text, target.name, libraries=libraries)
        for _ in range(_RUNS):
            for found, wanted in zip(executable(*arrays), expected):
                if problem := difference(np.asarray(found), wanted):
                    return f"{problem} with libraries" if libraries else problem
    return None


def module_text(body: str) -> str:
    return f"{_HELPERS}ENTRY main {{ {body} }}"


def random_arguments(module: Module) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [_random(parameter.shape, random) for parameter in module.entry.parameters]


def _random(shape: Shape, random: np.random.Generator) -> np.ndarray:
    values = (
        random.standard_normal(shape.dims, np.float32)
        if shape.dtype.is_float
        else random.integers(0, _INTEGER_RANGE, shape.dims)
    )
    return np.asarray(values).astype(shape.dtype.numpy)


def difference(found: np.ndarray, expected: np.ndarray) -> str | None:
    dtype = dtypes.BY_NUMPY[expected.dtype]
    tolerance = _TOLERANCES.get(dtype, _NARROW_TOLERANCE) if dtype.is_float else 0
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    error = np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1.0)
    return None if error <= tolerance else f"WRONG: relative error {error:.2g}"
