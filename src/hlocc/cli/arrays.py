"""A program's inputs and outputs: .npy, .npz and safetensors files, and random values."""

import io
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from hlocc.cli.console import counted, listed
from hlocc.cli.request import write_file
from hlocc.errors import UsageError
from hlocc.ir import Shape, dtypes
from hlocc.ir.dynamic_axes import DynamicAxes, describe

_SAFETENSORS_TYPES = {
    "BOOL": dtypes.PRED,
    **{f"I{bits}": dtypes.signed(bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": dtypes.unsigned(bits) for bits in (8, 16, 32, 64)},
    **{t.name.upper(): t for t in (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64, dtypes.C64)},
    "F8_E4M3": dtypes.F8E4M3FN,
    "F8_E5M2": dtypes.F8E5M2,
    "F8_E4M3FNUZ": dtypes.F8E4M3FNUZ,
    "F8_E5M2FNUZ": dtypes.F8E5M2FNUZ,
    "F8_E8M0": dtypes.F8E8M0FNU,
}
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_LISTED = 8  # shapes or names in one message
_RANDOM_INTEGERS = 8  # few enough to be valid indices and trip counts in most programs


def random_inputs(shapes: Sequence[Shape], seed: int) -> list[np.ndarray]:
    generator, arrays = np.random.default_rng(seed), []
    for dtype, dims, _ in shapes:
        values: np.ndarray
        if dtype.is_complex:
            values = generator.standard_normal(dims) + 1j * generator.standard_normal(dims)
        elif dtype.is_float:
            values = generator.standard_normal(dims, np.float64 if dtype.bits == 64 else np.float32)
        else:
            limit = min(dtype.integer_range[1] + 1, _RANDOM_INTEGERS)
            values = generator.integers(0, limit, dims, np.int8)
        arrays.append(np.asarray(values).astype(dtype.numpy, copy=False))
    return arrays


def read_inputs(
    paths: Sequence[Path],
    shapes: Sequence[Shape],
    axes: DynamicAxes,
    parameter_names: Callable[[], Sequence[str]],
) -> list[np.ndarray]:
    """Reads an array for each parameter: by name if all the names match, and else in order."""
    files = [(path, *_read(path)) for path in paths]
    labelled = [(path, key, values) for path, arrays, _ in files for key, values in arrays.items()]
    if len(labelled) != len(shapes):
        raise UsageError(
            f"the program takes {counted(len(shapes), 'argument')} ({listed(shapes, _LISTED)}), "
            f"but the input files hold {counted(len(labelled), 'array')}"
        )
    keys = [key for _, key, _ in labelled]
    names = parameter_names() if len(keys) > 1 and any(keys) else []
    order = _named_order(keys, names)
    if order is not None:
        labelled = [labelled[place] for place in order]
    else:
        labelled = [
            (path, key, arrays[key]) for path, arrays, kept in files for key in _order(path, arrays, kept)
        ]
        _warn_of_partial_match([(path, key) for path, key, _ in labelled], names)
    return [
        _fitted(values, shape, axes, _label(path, key), number)
        for number, ((path, key, values), shape) in enumerate(zip(labelled, shapes))
    ]


def _label(path: Path, key: str) -> str:
    return f"{path} ({key})" if key else str(path)


def _base_name(name: str) -> str:
    """`x` for `x.1`, since XLA makes a name unique by adding a number."""
    return re.sub(r"\.\d+$", "", name)


def _named_order(keys: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """For each parameter the place of its array in `keys`, or None unless all the names match."""
    for spelled in (list(names), [_base_name(name) for name in names]):
        if sorted(spelled) == sorted(keys) and len(set(keys)) == len(keys):
            return [keys.index(name) for name in spelled]
    return None


def _warn_of_partial_match(sources: Sequence[tuple[Path, str]], names: Sequence[str]) -> None:
    """Warns if arrays go to the parameters in order, though some of them have a parameter's name."""
    known = {*names, *map(_base_name, names)}
    is_any_named = any(key in known for _, key in sources if key)
    is_any_elsewhere = any(key not in ("", name, _base_name(name)) for (_, key), name in zip(sources, names))
    if is_any_named and is_any_elsewhere:
        rows = "".join(f"\n  {_label(*source)} -> {name}" for source, name in zip(sources, names))
        warnings.warn(
            f"only some of the arrays' names are parameters' names, so the arrays are taken in order:{rows}",
            stacklevel=1,
        )


def _order(path: Path, arrays: dict[str, np.ndarray], keeps_order: bool) -> list[str]:
    numbered = [re.fullmatch(r"(\D*)(\d{1,9})", key) for key in arrays]
    if all(numbered) and len({found[1] for found in numbered if found}) == 1:
        return [found[0] for found in sorted(filter(None, numbered), key=lambda found: int(found[2]))]
    if keeps_order or len(arrays) == 1:
        return list(arrays)
    raise UsageError(
        f"{path}: safetensors keeps no order, so name the arrays after the program's parameters, or number "
        f"them as arg0, arg1...; they are named {listed(list(arrays), _LISTED)}"
    )


def _read(path: Path) -> tuple[dict[str, np.ndarray], bool]:
    """The arrays by name, and whether the format keeps them in the order that they were saved."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x93NUMPY"):
            return {"": np.load(io.BytesIO(data))}, True
        if data[8:9] == b"{" and int.from_bytes(data[:8], "little") < 1 << 32:
            return _from_safetensors(data), False
        if data.startswith(b"PK"):
            with np.load(io.BytesIO(data)) as archive:
                arrays = dict(archive)
            if not all(isinstance(values, np.ndarray) for values in arrays.values()):
                raise ValueError("the archive holds files that are not arrays")
            return arrays, True
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is damaged, or holds something other than arrays of numbers: {error}"
        ) from None
    raise UsageError(f"{path} is not an .npy, .npz or safetensors file")


def _from_safetensors(data: bytes) -> dict[str, np.ndarray]:
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            stored = memoryview(data)[start:][first:last]
            arrays[name] = np.frombuffer(stored, _SAFETENSORS_TYPES[entry["dtype"]].numpy).reshape(
                entry["shape"]
            )
    return arrays


def _fitted(values: np.ndarray, shape: Shape, axes: DynamicAxes, origin: str, number: int) -> np.ndarray:
    wanted = shape.dtype.numpy
    if not axes.fits(values.shape, number, shape):
        raise UsageError(
            f"argument {number} must be {describe(shape, axes.of_parameter(number))}, "
            f"but {origin} has the shape {list(values.shape)}"
        )
    if values.dtype == wanted:
        return values
    if values.dtype.type is np.void and not values.dtype.names:
        # NumPy saves bf16 and the 8-bit floats as bytes without a type.
        if values.itemsize == wanted.itemsize and not _is_numpy_type(wanted):
            return values.view(wanted)
        values = values.view(dtypes.BF16.numpy) if values.itemsize == 2 else values
    source = dtypes.BY_NUMPY.get(values.dtype if values.dtype.isnative else values.dtype.newbyteorder())
    if source and (shape.dtype.is_complex or not source.is_complex):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            converted = values.astype(wanted)
            before, after = (x.astype(np.complex128) for x in (values, converted))
            unchanged = np.array_equal(converted.astype(values.dtype), values)
        if np.array_equal(before, after, equal_nan=True) and (unchanged or not source.is_integer):
            return converted
        rounds = shape.dtype.kind in ("float", "complex") and source.kind in ("float", "complex")
        if rounds and np.array_equal(np.isfinite(before), np.isfinite(after)):
            warnings.warn(f"{origin} holds {source}, which is rounded to {shape.dtype}", stacklevel=1)
            return converted
    raise UsageError(
        f"argument {number} must be {shape}, but {origin} holds {values.dtype} values that do not fit it"
    )


def _is_numpy_type(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def check_outputs(paths: Sequence[Path], shapes: Sequence[Shape]) -> None:
    for path in paths:
        if path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
            raise UsageError(f"{path}: an output's name must end in .npy, .npz or .safetensors")
    kinds = {path.suffix.lower() for path in paths}
    if (len(paths) != len(shapes)) if kinds == {".npy"} else len(paths) > 1:
        raise UsageError(
            f"the program has {counted(len(shapes), 'result')}; give one .npz or .safetensors, or one .npy for each"
        )
    for shape in shapes if kinds == {".safetensors"} else ():
        if shape.dtype not in _SAFETENSORS_TYPES.values():
            raise UsageError(f"safetensors cannot hold {shape.dtype}; use .npz")


def write_outputs(paths: Sequence[Path], arrays: Sequence[np.ndarray]) -> None:
    untyped = [x if _is_numpy_type(x.dtype) else x.view(f"V{x.itemsize}") for x in arrays]
    for number, path in enumerate(paths):
        buffer = io.BytesIO()
        if path.suffix.lower() == ".npy":
            np.save(buffer, untyped[number])
        elif path.suffix.lower() == ".npz":
            np.savez(buffer, *untyped)
        else:
            _write_safetensors(buffer, arrays)
        write_file(path, buffer.getvalue())


def _write_safetensors(stream: io.BytesIO, arrays: Sequence[np.ndarray]) -> None:
    codes = {dtype.numpy: code for code, dtype in _SAFETENSORS_TYPES.items()}
    # The widest elements come first, so that every array is aligned.
    ordered = sorted(enumerate(arrays), key=lambda pair: -pair[1].itemsize)
    entries, offset = {}, 0
    for number, x in ordered:
        entries[f"arr_{number}"] = {
            "dtype": codes[x.dtype],
            "shape": x.shape,
            "data_offsets": [offset, offset + x.nbytes],
        }
        offset += x.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    stream.write(len(header).to_bytes(8, "little") + header)
    for _, x in ordered:
        stream.write(x.tobytes())
