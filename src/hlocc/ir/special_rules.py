"""The shape rules of linear algebra, FFT, batch norm, random numbers and collectives."""

from hlocc.ir import dtypes
from hlocc.ir.shape import Shape, other_axes
from hlocc.ir.shape_rules import Attrs, Shapes, combined_types, one_or_tuple, require, require_axes


def token(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    return Shape(dtypes.TOKEN)


def fft(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    operand, kind, length = shapes[0], attrs["fft_type"], attrs["fft_length"]
    require(kind in ("FFT", "IFFT", "RFFT", "IRFFT"), f"unknown FFT type {kind}")
    require(1 <= len(length) <= min(3, operand.rank), "an FFT covers one to three of the operand's axes")
    whole = (*operand.dims[: -len(length)], *length)
    half = (*whole[:-1], whole[-1] // 2 + 1 if whole[-1] else 0)
    # JAX asks for no points of a spectrum of one.
    fitting = (half, (*whole[:-1], whole[-1] // 2 + 1)) if kind == "IRFFT" else (whole,)
    require(operand.dims in fitting, f"{operand} does not fit {list(length)}")
    if kind == "RFFT":
        require(operand.dtype in (dtypes.F32, dtypes.F64), "a real FFT takes f32 or f64")
        return Shape(dtypes.C64 if operand.dtype is dtypes.F32 else dtypes.C128, half)
    require(operand.dtype.is_complex, "the operand must be complex")
    return Shape(dtypes.real_part(operand.dtype) if kind == "IRFFT" else operand.dtype, whole)


def cholesky(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    a = shapes[0]
    require(a.dtype.is_float or a.dtype.is_complex, f"the op is not defined for {a.dtype}")
    require(a.rank >= 2 and a.dims[-1] == a.dims[-2], f"{a} is not a batch of square matrices")
    return a


def triangular_solve(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    a, b = cholesky(shapes, attrs, shape), shapes[1]
    require(attrs["transpose_a"] in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"), "unknown transpose_a")
    require(
        (a.dtype, a.rank, a.dims[:-2]) == (b.dtype, b.rank, b.dims[:-2])
        and a.dims[-1] == b.dims[-2 if attrs["left_side"] else -1],
        f"the matrix {a} does not fit the right-hand side {b}",
    )
    return b


def _per_feature(operand: Shape, vectors: Shapes, attrs: Attrs) -> Shape:
    require(operand.dtype.is_float, f"the op is not defined for {operand.dtype}")
    require_axes([attrs["feature_index"]], operand.rank, "feature_index")
    features = operand.dims[attrs["feature_index"]]
    require(all(v.dims == (features,) for v in vectors), f"expected vectors of {features} features")
    return Shape(operand.dtype, (features,))


def batch_norm_training(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    return Shape.tuple_of([shapes[0], *[_per_feature(shapes[0], shapes[1:], attrs)] * 2])


def batch_norm_inference(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    _per_feature(shapes[0], shapes[1:], attrs)
    return shapes[0]


def batch_norm_grad(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    require(shapes[4].dims == shapes[0].dims, "the gradient must have the operand's size")
    return batch_norm_training(shapes[:4], attrs, shape)


def rng_bit_generator(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    require(attrs["algorithm"] in ("default", "three_fry", "philox"), "unknown algorithm")
    require(shapes[0].rank == 1, "the state must be a vector")
    require(len(shape.elements) == 2, "the result must be the new state and the random bits")
    return Shape.tuple_of([shapes[0], shape.elements[1]])


def random_state(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    return Shape(dtypes.U64, (2,))


def rng(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    require(attrs["distribution"] in ("uniform", "normal"), "unknown distribution")
    require(shapes[0] == shapes[1] and not shapes[0].dims, "the bounds must be scalars of one type")
    return Shape(shapes[0].dtype, shape.dims)


def ragged_dot(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    lhs, rhs, groups = shapes
    batch, contracting, ragged = (attrs[f"lhs_{role}_dims"] for role in ("batch", "contracting", "ragged"))
    taken = [attrs[f"rhs_{role}_dims"] for role in ("batch", "contracting", "group")]
    require_axes([*batch, *contracting], lhs.rank, "lhs dimensions")
    require_axes([axis for axes in taken for axis in axes], rhs.rank, "rhs dimensions")
    require_axes(ragged, lhs.rank, "lhs_ragged_dims")
    require(len(ragged) == 1, "expected one ragged dimension")
    require(groups.rank > 0 and groups.dtype.is_integer, "the group sizes must be an array of integers")
    require(
        [[lhs.dims[a] for a in axes] for axes in (batch, contracting)]
        == [[rhs.dims[a] for a in axes] for axes in taken[:2]],
        f"the batch or contracting dimensions of {lhs} and {rhs} differ",
    )
    grouped = [] if ragged[0] in (*batch, *contracting) else [groups.dims[-1]]
    require([rhs.dims[a] for a in taken[2]] == grouped, "rhs_group_dims does not fit the group sizes")
    dims = [groups.dims[-1]] if ragged[0] in contracting else []
    dims += [lhs.dims[a] for a in (*batch, *other_axes(lhs.rank, batch, contracting))]
    return Shape(shape.dtype, (*dims, *(rhs.dims[a] for a in other_axes(rhs.rank, *taken))))


def device_id(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    return Shape(dtypes.U32)


def _group_size(attrs: Attrs) -> int | None:
    """None where the op alone does not say: its groups then span all replicas or all partitions."""
    members = [member for group in attrs["replica_groups"] for member in group]
    require(
        len(set(members)) == len(members) and all(member >= 0 for member in members),
        "replica_groups must hold distinct ids",
    )
    if not members or (attrs["channel_id"] is not None and not attrs["use_global_device_ids"]):
        return None
    return len(attrs["replica_groups"][0])


def _resized(operand: Shape, axis: int, size: int) -> Shape:
    return Shape(operand.dtype, (*operand.dims[:axis], size, *operand.dims[axis + 1 :]))


def _regrouped(shapes: Shapes, attrs: Attrs, shape: Shape, grows: bool) -> list[Shape]:
    axis, members, results = attrs["dimension"], _group_size(attrs), shape.leaves()
    require(len(results) == len(shapes), "expected one result for each operand")
    for operand, result in zip(shapes, results):
        require_axes([axis], min(operand.rank, result.rank), "dimension")
        part, whole = (operand.dims[axis], result.dims[axis])[:: 1 if grows else -1]
        require(
            whole == part * (members or whole // max(part, 1)),
            f"{operand} and {result} do not fit the size of the group",
        )
    return [_resized(operand, axis, result.dims[axis]) for operand, result in zip(shapes, results)]


def _reduced(shapes: Shapes, attrs: Attrs) -> Shape:
    """A lone operand may be summed in a wider type. Several share a combiner, whatever their types."""
    dtype = combined_types(attrs["to_apply"], 1)[0]
    return Shape(dtype, shapes[0].dims) if len(shapes) == 1 else Shape.tuple_of(shapes)


def all_reduce(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    _group_size(attrs)
    return _reduced(shapes, attrs)


def reduce_scatter(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    return _reduced(_regrouped(shapes, attrs, shape, grows=False), attrs)


def all_gather(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    return one_or_tuple(_regrouped(shapes, attrs, shape, grows=True))


def all_to_all(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    split, concat, members = attrs["split_dimension"], attrs["concat_dimension"], _group_size(attrs)
    if split is None:
        return Shape.tuple_of(shapes)
    require(len(shape.leaves()) == len(shapes), "expected one result for each operand")
    results = []
    for operand, result in zip(shapes, shape.leaves()):
        for axis in (split, concat):
            require_axes([axis], min(operand.rank, result.rank), "split and concat dimensions")
        count = members or max(operand.dims[split] // max(result.dims[split], 1), 1)
        require(operand.dims[split] % count == 0, f"{operand} does not split into {count} parts")
        part = _resized(operand, split, operand.dims[split] // count)
        results.append(_resized(part, concat, part.dims[concat] * count))
    return one_or_tuple(results)


def collective_broadcast(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    _group_size(attrs)
    return one_or_tuple(shapes)


def collective_permute(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    pairs = attrs["source_target_pairs"]
    require(
        all(len(pair) == 2 and min(pair) >= 0 for pair in pairs)
        and all(len(set(side)) == len(pairs) for side in zip(*pairs)),
        "each source and each target may occur in one pair",
    )
    return one_or_tuple(shapes)


def sorted_scatter(shapes: Shapes, attrs: Attrs, shape: Shape) -> Shape:
    require(len(shapes) in (3, 4), "expected a matrix, row numbers, updates and perhaps their order")
    table, keys, updates, *order = shapes
    require(table.rank == updates.rank == 2 and table.dims[1] == updates.dims[1], "the rows differ in length")
    require(
        keys.dims == (order[0].dims if order else updates.dims[:1]), "expected one update for each number"
    )
    return Shape(combined_types(attrs["to_apply"], 1)[0], table.dims)
