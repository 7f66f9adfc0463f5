"""Where scalar nodes round and where they form FMAs.

Emitters and compilers add neither, so the same nodes give the same bits in every kernel. `passes/rounding.py`
says which values must be rounded.
"""

from collections.abc import Sequence

from hlocc.ir import dtypes
from hlocc.loops.scalar import ROUNDED_PRODUCT, SUMMED_PRODUCT, Node, Nodes

_SMALLEST_NORMAL_BITS, _MAX_BOUND_DEPTH = 1 << 23, 8
_EXACT_OPS = ("load", "local", "constant", "round", "convert", "reinterpret", "state")


def rounded(nodes: Nodes, value: int) -> int:
    """The value as it would be stored."""
    node = nodes.items[value]
    if node.dtype is dtypes.BF16:
        return value if node.op in _EXACT_OPS else nodes.add(Node("round", node.dtype, (value,)))
    return nodes.add(node._replace(attr=ROUNDED_PRODUCT)) if _is_contractible(node) else value


def arithmetic(nodes: Nodes, node: Node, must_round: bool) -> int:
    """Adds the node of an elementwise op."""
    if must_round and node.dtype is not dtypes.BF16:
        return nodes.add(node._replace(attr=ROUNDED_PRODUCT))
    value = nodes.add(_contracted(nodes, node))
    return rounded(nodes, value) if must_round else value


def _contracted(nodes: Nodes, node: Node) -> Node:
    """A sum or difference as an FMA, if one of its operands is a product that may stay unrounded."""
    if node.op not in ("add", "subtract") or node.args[0] == node.args[1]:
        return node
    left, right = (nodes.items[arg] for arg in node.args)
    if _is_contractible(left):
        op = "multiply-add" if node.op == "add" else "multiply-subtract"
        return Node(op, node.dtype, (*left.args, node.args[1]))
    if _is_contractible(right):
        op = "multiply-add" if node.op == "add" else "negated-multiply-add"
        return Node(op, node.dtype, (*right.args, node.args[0]))
    return node


def as_term(nodes: Nodes, value: int) -> int:
    """What a reduction adds up. If that is a product that may stay unrounded, each step becomes an FMA."""
    node = product = nodes.items[value]
    if node.op == "convert" and (nodes.items[node.args[0]].dtype, node.dtype) == (dtypes.BF16, dtypes.F32):
        product = nodes.items[node.args[0]]
    if not _is_contractible(product):
        return value
    return nodes.add(Node("multiply", node.dtype, product.args, SUMMED_PRODUCT))


def is_never_subnormal(nodes: Sequence[Node], value: int) -> bool:
    """Whether it is an f32 sum of squares and a normal constant, as a softened distance is."""
    return _lower_bound(nodes, nodes[value], _MAX_BOUND_DEPTH) >= _SMALLEST_NORMAL_BITS


def _lower_bound(nodes: Sequence[Node], node: Node, depth: int) -> int:
    """The bits of an f32 that the node is at least, unless it is a NaN; or -1 if it may be negative."""
    if node.dtype is not dtypes.F32 or not depth:
        return -1
    if node.op == "constant":
        return -1 if node.bits >> 31 else node.bits
    is_square = node.op in ("multiply", "multiply-add") and node.args[0] == node.args[1]
    if not is_square and node.op != "add":
        return -1
    bounds = [_lower_bound(nodes, nodes[term], depth - 1) for term in node.args[2 if is_square else 0 :]]
    return -1 if -1 in bounds else max(bounds, default=0)


def _is_contractible(node: Node) -> bool:
    is_product = node.op == "multiply" and node.attr is None
    return is_product and node.dtype in (dtypes.BF16, dtypes.F32, dtypes.F64)
