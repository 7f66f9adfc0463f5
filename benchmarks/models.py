"""Real models from a folder: HLO dumps, and Python files whose `build(size)` gives a function and its arguments.

Both run on whichever back end JAX has been told to use, so hlocc is timed as a JAX back end.
"""

import math
import re
import runpy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compiler
from jax._src.lib import _jax, xla_client
from jaxlib import _hlo

_PARAMETER = re.compile(r"^\s*%?(\S+) = (\w+)\[([\d,]*)\]\S* parameter\((\d+)\)", re.M)
_TYPES = {"pred": "bool", "bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
# By a parameter's name, the mean and the deviation of its values. A script's own values give way to the first list,
# whose parameters decide whether a rounding can change the result.
_SENSITIVE = [
    (r"[._]nu[._\[]", 1e-4, 1e-5),  # from moments of zero, Adam's step is the sign of the gradient
    (r"[._]mu[._\[]", 0.0, 1e-4),
    (r"token_embed|'embed'", 0.0, 1.0),
    (r"self_attention_+query", 0.0, 0.002),  # MaxText folds the scale of the scores into these weights
]
# The rest keep every layer's outputs near 1.
_DISTRIBUTIONS = [
    *_SENSITIVE,
    (r"(scale|var|weight)_*(\.\d+)?$", 1.0, 0.05),
    (r"^img|cache", 0.0, 1.0),
    (r"", 0.0, 0.02),
]
_POOL = 1_000_003  # values that are repeated to fill an array; a prime, so that no two rows are equal
_VARIED_INTEGERS = r"label|ids|^dec\b|tokens"  # others are positions and lengths, and are 1


def _numpy_type(name):
    return jnp.dtype(_TYPES.get(name) or {"s": "int", "u": "uint"}[name[0]] + name[1:])


@partial(jax.jit, static_argnums=(0, 1))
def _draw(dims, dtype, seed, mean, deviation):
    """Uniform values from a hash of each index, made on the device, and the same on every back end."""
    bits = jnp.full(dims, seed, jnp.uint32)
    for axis in range(len(dims)):
        bits = (bits + jax.lax.broadcasted_iota(jnp.uint32, dims, axis)) * np.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
        bits ^= bits >> 13
    unit = ((bits >> 16).astype(jnp.float32) - 2**15) / 2**15
    return (mean + deviation * math.sqrt(3) * unit).astype(dtype)


class Dump:
    """With `wide`, bf16 becomes f32, or else f32 becomes f64, and every product is exact."""

    def __init__(self, path, size, wide=False):
        text = path.read_text()
        entry = text[text.index("\nENTRY") :]
        self.parameters = sorted(_PARAMETER.findall(entry[: entry.index("\n}")]), key=lambda p: int(p[3]))
        header = text.partition("\n")[0]
        self.donations = [(int(out), int(arg)) for out, arg in re.findall(r"\{(\d+)\}: \((\d+),", header)]
        self.widened = {}
        if wide:
            self.widened = {"bf16": "f32"} if "bf16[" in text else {} if "bitcast" in text else {"f32": "f64"}
            jax.config.update("jax_enable_x64", True)
            text = re.sub(r"\b(bf16|f32)(?=\[)", lambda name: self.widened.get(name[0], name[0]), text)
            text = re.sub(r", operand_precision=\{[^}]*\}", "", text)
            text = re.sub(r" (dot|convolution)\([^)]*\)", r"\g<0>, operand_precision={highest,highest}", text)
        self.program = _jax.mlir.hlo_to_stablehlo(
            _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
        )

    def arguments(self):
        arrays = []
        for name, kind, sizes, number in self.parameters:
            dims, dtype = tuple(int(n) for n in sizes.split(",") if n), _numpy_type(kind)
            if jnp.issubdtype(dtype, jnp.floating):
                mean, deviation = next(rest for pattern, *rest in _DISTRIBUTIONS if re.search(pattern, name))
            else:
                mean, deviation = (5.0, 2.0) if re.search(_VARIED_INTEGERS, name) else (1.0, 0.0)
            array = _draw(dims, dtype, *np.uint32([number]), *np.float32([mean, deviation]))
            arrays.append(array.astype(_numpy_type(self.widened.get(kind, kind))))
        return arrays

    def compile(self):
        """A function of the list of arguments, which feeds donated ones from its results; and its scratch."""
        device = jax.devices()[0]
        options = compiler.get_compile_options(1, 1)
        executable = device.client.compile_and_load(self.program, xla_client.DeviceList((device,)), options)

        def run(arguments):
            shards = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
            for result, argument in self.donations:
                arguments[argument] = shards[result][0]
            return [result for [result] in shards]

        return run, executable.get_compiled_memory_stats().temp_size_in_bytes


def _conditioned(path, array):
    name = jax.tree_util.keystr(path)
    for pattern, mean, deviation in _SENSITIVE:
        if re.search(pattern, name) and jnp.issubdtype(array.dtype, jnp.floating):
            values = np.random.default_rng(list(name.encode())).standard_normal(min(array.size, _POOL))
            return jnp.asarray(np.resize((mean + deviation * values).astype(array.dtype), array.shape))
    return array


class Script:
    """With `wide`, bf16 arguments become f32, and every product is exact."""

    def __init__(self, path, size, wide=False):
        function, arguments = runpy.run_path(str(path))["build"](size)
        arguments = jax.tree.map_with_path(_conditioned, arguments)
        if wide:
            jax.config.update("jax_default_matmul_precision", "highest")
            arguments = jax.tree.map(
                lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, arguments
            )
        self._arguments, self._lowered = arguments, jax.jit(function).lower(*arguments)

    def arguments(self):
        return self._arguments

    def compile(self):
        compiled = self._lowered.compile()
        return lambda arguments: jax.tree.leaves(
            compiled(*arguments)
        ), compiled.memory_analysis().temp_size_in_bytes


KINDS = {".hlo": Dump, ".py": Script}


def argument_bytes(path):
    """Of a dump, by its header. A script counts as small."""
    header = re.search(r"entry_computation_layout=\{\((.*?)\)->", path.read_text())
    shapes = re.findall(r"(\w+)\[([\d,]*)\]", header[1]) if header else []
    return sum(
        _numpy_type(t).itemsize * math.prod(int(n) for n in dims.split(",") if n) for t, dims in shapes
    )
