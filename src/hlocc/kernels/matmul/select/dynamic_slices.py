"""Reads one layer of stacked weights where it lies, as in a scan over layers."""

from hlocc.ir import dtypes
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.layouts import Layout
from hlocc.kernels.matmul.select.lowering import Product


def through_dynamic_slice(product: Product, graph: Graph) -> Product:
    """If the right factor is a dynamic slice, the product of the sliced array and the slice's indices."""
    window, p = product.rhs, product.problem
    if window.opcode != "dynamic-slice" or window not in graph.users or window in graph.stored:
        return product
    whole, *starts = window.operands
    if any(start.dtype not in (dtypes.S32, dtypes.U32, dtypes.S64) for start in starts):
        return product
    runs = zip((*p.batch, p.k, p.n), p.rhs.strides())
    steps = row_major_strides(whole.dims)
    layout = Layout(tuple((run,) for run in runs), p.rhs.offset).moved(window.dims, steps)
    if layout is None or not layout.is_matrix() or not graph.is_kept(whole):
        return product
    *batch, row, column = layout.strides() or ()
    moving = [axis for axis, size in enumerate(window.dims) if size < whole.dims[axis]]
    problem = p._replace(
        rhs=p.rhs._replace(batch=tuple(batch), row=row, column=column, offset=layout.offset),
        starts=tuple((starts[a].dtype, whole.dims[a] - window.dims[a], steps[a]) for a in moving),
    )
    return product._replace(problem=problem, rhs=whole, starts=tuple(starts[axis] for axis in moving))
