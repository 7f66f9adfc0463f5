"""Dots, convolutions, factorizations, FFTs, batch norm and top-k. They compute in 64 bits and round once."""

import math
from collections.abc import Sequence

import numpy as np

from hlocc.interpreter.combining import windows
from hlocc.interpreter.movement import as_index, positions_along
from hlocc.interpreter.values import Meaning, NDArray, Value, convert, total_order_key, widest
from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.attributes import WindowDim
from hlocc.ir.shape import other_axes


def _factor(inst: Instruction, x: NDArray) -> NDArray:
    """Returns an operand of a product, in a type that holds the result."""
    if inst.dtype.is_integer and dtypes.BY_NUMPY[x.dtype].is_float:
        x = convert(x, inst.dtype)
    return widest(x).astype(widest(np.zeros((), inst.dtype.numpy)).dtype, copy=False)


def _grouped(x: NDArray, *groups: Sequence[int]) -> NDArray:
    """Returns `x` with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _contract(inst: Instruction, lhs: NDArray, rhs: NDArray, without: Sequence[int] = ()) -> NDArray:
    """Returns the product, as [batch, lhs's free axes, rhs's free axes].

    The axes `without` have been taken out of `rhs`.
    """
    op = inst.op_as(ops.Contraction)
    batch, summed = op.lhs_batch_dims, op.lhs_contracting_dims
    left = _grouped(lhs, batch, other_axes(lhs.ndim, batch, summed), summed)
    batch, summed = (
        tuple(n - sum(w < n for w in without) for n in axes)
        for axes in (op.rhs_batch_dims, op.rhs_contracting_dims)
    )
    return left @ _grouped(rhs, batch, summed, other_axes(rhs.ndim, batch, summed))


def _dot(inst: Instruction, lhs: NDArray, rhs: NDArray) -> NDArray:
    return convert(_contract(inst, _factor(inst, lhs), _factor(inst, rhs)), inst.dtype).reshape(inst.dims)


def _ragged_dot(inst: Instruction, lhs: NDArray, rhs: NDArray, sizes: NDArray) -> NDArray:
    op, lhs, rhs = inst.op_as(ops.RaggedDot), _factor(inst, lhs), _factor(inst, rhs)
    [ragged] = op.lhs_ragged_dims
    batch, summed = op.lhs_batch_dims, op.lhs_contracting_dims
    if ragged in batch:
        return convert(_contract(inst, lhs, rhs), inst.dtype).reshape(inst.dims)
    # Each group's bounds may vary along the axes that come before the ragged one.
    peers = summed if ragged in summed else other_axes(lhs.ndim, batch, summed)
    leading = [*batch, *peers[: peers.index(ragged)]][: sizes.ndim - 1]
    ends = np.cumsum(as_index(sizes), -1)
    positions, parts = positions_along(lhs.shape, ragged), []
    for group in range(sizes.shape[-1]):
        start, end = (
            np.expand_dims(
                bound[..., group].transpose(np.argsort(leading).tolist()), other_axes(lhs.ndim, leading)
            )
            for bound in (ends - as_index(sizes), ends)
        )
        rows = np.where((start <= positions) & (positions < end), lhs, 0)
        weights = rhs if ragged in summed else rhs.take(group, op.rhs_group_dims[0])
        parts.append(_contract(inst, rows, weights, op.rhs_group_dims))
    return convert(np.stack(parts) if ragged in summed else np.sum(parts, 0), inst.dtype).reshape(inst.dims)


def _convolution(inst: Instruction, image: NDArray, kernel: NDArray) -> NDArray:
    op = inst.op_as(ops.Convolution)
    axes = op.dim_labels
    window = op.window
    feature_groups = op.feature_group_count
    batch_groups = op.batch_group_count
    groups = feature_groups * batch_groups
    order = (axes.output_batch, *axes.output_spatial, axes.output_feature)
    dims = [inst.dims[axis] for axis in order]
    image = _factor(inst, image).transpose(axes.input_batch, *axes.input_spatial, axes.input_feature)
    kernel = _factor(inst, kernel).transpose(*axes.kernel_spatial, axes.kernel_input, axes.kernel_output)
    kernel = np.flip(kernel, tuple(axis for axis, w in enumerate(window) if w.reversed))
    rows, depth, width = math.prod(dims[:-1]), kernel.shape[-2], dims[-1] // groups
    total = np.zeros((groups, rows, width), image.dtype)
    taps = kernel.reshape(math.prod(kernel.shape[:-2]), depth, groups, width)
    for patch, tap in zip(windows(image, 0, (WindowDim(1), *window, WindowDim(1))), taps):
        patch = patch.reshape(batch_groups, rows, feature_groups, depth).transpose(0, 2, 1, 3)
        total += patch.reshape(groups, rows, depth) @ tap.transpose(1, 0, 2)
    return convert(total.transpose(1, 0, 2).reshape(dims).transpose(np.argsort(order).tolist()), inst.dtype)


def _fft(inst: Instruction, x: NDArray) -> NDArray:
    op = inst.op_as(ops.Fft)
    if not x.size or not inst.shape.size:
        return np.zeros(inst.dims, inst.dtype.numpy)
    transform = getattr(np.fft, op.fft_type.lower() + "n")
    return convert(transform(widest(x), op.fft_length, range(-len(op.fft_length), 0)), inst.dtype)


def _cholesky(inst: Instruction, x: NDArray) -> NDArray:
    """Factors by columns. A matrix that is not positive definite gives NaN, and the other triangle is zero."""
    lower = inst.op_as(ops.Cholesky).lower
    a = widest(x) if lower else widest(x).mT
    factor = np.zeros_like(a)
    for n in range(a.shape[-1]):
        column = a[..., n:, n] - (factor[..., n:, :n] * factor[..., n, None, :n].conj()).sum(-1)
        factor[..., n:, n] = column / np.sqrt(column[..., :1].real)
    factor = np.tril(np.where(np.isnan(factor).any((-2, -1), keepdims=True), np.nan, factor))
    return convert(factor if lower else factor.mT, inst.dtype)


def _triangular_solve(inst: Instruction, a: NDArray, b: NDArray) -> NDArray:
    op = inst.op_as(ops.TriangularSolve)
    left, lower, transpose = op.left_side, op.lower, op.transpose_a
    a, x = widest(a), widest(b).copy()
    if transpose == "ADJOINT":
        a = a.conj()
    # x a = b is solved as aT xT = bT.
    if (transpose != "NO_TRANSPOSE") == left:
        a, lower = a.mT, not lower
    rows = x if left else x.mT
    if not lower:
        a, rows = a[..., ::-1, ::-1], rows[..., ::-1, :]
    for n in range(a.shape[-1]):
        rows[..., n, :] -= (a[..., n, :n, None] * rows[..., :n, :]).sum(-2)
        if not op.unit_diagonal:
            rows[..., n, :] /= a[..., n, n, None]
    return convert(x, inst.dtype)


def _per_feature(inst: Instruction, x: NDArray, *vectors: NDArray) -> tuple[tuple[int, ...], list[NDArray]]:
    axes = other_axes(x.ndim, [inst.op_as(ops.BatchNorm).feature_index])
    return axes, [widest(x), *(np.expand_dims(widest(vector), axes) for vector in vectors)]


def _deviation(inst: Instruction, variance: NDArray) -> NDArray:
    return np.sqrt(variance + inst.op_as(ops.BatchNorm).epsilon)


def _as_results(inst: Instruction, *values: NDArray) -> Value:
    return tuple(convert(x, leaf.dtype).reshape(leaf.dims) for x, leaf in zip(values, inst.shape.leaves()))


def _batch_norm_inference(inst: Instruction, *operands: NDArray) -> NDArray:
    _, (x, scale, offset, mean, variance) = _per_feature(inst, *operands)
    return convert((x - mean) / _deviation(inst, variance) * scale + offset, inst.dtype)


def _batch_norm_training(inst: Instruction, *operands: NDArray) -> Value:
    axes, (x, scale, offset) = _per_feature(inst, *operands)
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return _as_results(inst, (x - mean) / _deviation(inst, variance) * scale + offset, mean, variance)


def _batch_norm_grad(inst: Instruction, *operands: NDArray) -> Value:
    axes, (x, scale, mean, variance) = _per_feature(inst, *operands[:4])
    dy, deviation = widest(operands[4]), _deviation(inst, variance)
    normal = (x - mean) / deviation
    dx = dy - dy.mean(axes, keepdims=True) - normal * (dy * normal).mean(axes, keepdims=True)
    return _as_results(inst, dx * scale / deviation, (dy * normal).sum(axes), dy.sum(axes))


def _topk(inst: Instruction, x: NDArray) -> Value:
    """Returns the best values and their indices. Floats are in their total order, and the lower index wins a tie."""
    op, key = inst.op_as(ops.TopK), total_order_key(x)
    order = np.argsort(~key if op.largest else key, kind="stable")[..., : op.k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


MEANINGS: dict[str, Meaning] = {
    "dot": _dot,
    "ragged-dot": _ragged_dot,
    "convolution": _convolution,
    "fft": _fft,
    "cholesky": _cholesky,
    "triangular-solve": _triangular_solve,
    "batch-norm-inference": _batch_norm_inference,
    "batch-norm-training": _batch_norm_training,
    "batch-norm-grad": _batch_norm_grad,
    "topk": _topk,
}
