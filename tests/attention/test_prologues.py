"""An attention op's keys and values may be any scalar nodes."""

import numpy as np
import pytest
from support import TARGETS, normal, run

from hlocc.ir import Module, Shape, build
from hlocc.ir.dtypes import F32, S8, S32
from hlocc.ir.printer import print_module
from hlocc.kernels.attention.form import DEPTH, KEY, ROW, Forward, Matrix, Product, Scores
from hlocc.kernels.attention.op import Attention
from hlocc.loops import index as ix
from hlocc.loops.scalar import Node, Nodes

ROWS, DEEP, PAGES, PAGE_SIZE, USED_PAGES = 3, 20, 7, 8, 5
KEYS = USED_PAGES * PAGE_SIZE


def paged_attention():
    """Its keys and values are one int8 cache, read through a table of pages, with a scale for each slot."""
    nodes, row, depth = Nodes(), ix.variable(ROW, ROWS), ix.variable(DEPTH, DEEP)
    entry, offset = ix.split(ix.variable(KEY, KEYS), (USED_PAGES, PAGE_SIZE))
    page = ix.loaded(nodes.add(Node("load", S32, (), 1, entry)), PAGES - 1)
    slot, by_row = ix.join([page, offset], (PAGES, PAGE_SIZE)), ix.join([row, depth], (ROWS, DEEP))
    stored = nodes.add(Node("load", S8, (), 2, slot.times(DEEP).plus(depth)))
    factors = nodes.add(Node("convert", F32, (stored,))), nodes.add(Node("load", F32, (), 3, slot))
    cache = Matrix(nodes.add(Node("multiply", F32, factors)), DEEP, F32)
    query = Matrix(nodes.add(Node("load", F32, (), 0, by_row)), DEEP, F32)
    logit = nodes.add(Node("score", F32))
    weight = nodes.add(Node("exponent", F32, (logit,)))
    scores = Scores(1, ROWS, KEYS, query, cache, tuple(nodes.items), logit, skip=None, exact=True)
    op = Attention(Forward(scores, Product(weight, cache, by_row), normalized=True, guard=None, splits=1))

    slots = (PAGES, PAGE_SIZE)
    operands = [
        Shape(F32, (ROWS, DEEP)),
        Shape(S32, (USED_PAGES,)),
        Shape(S8, (*slots, DEEP)),
        Shape(F32, slots),
    ]
    results = Shape.tuple_of([operands[0], *[Shape(F32, (1, 1, ROWS))] * 2])
    return Module("paged", build.trace("main", operands, lambda *xs: build.make(op, *xs, shape=results)))


@pytest.mark.parametrize("target", TARGETS)
def test_a_paged_and_quantized_cache_is_read_in_place(target):
    queries, table = normal(ROWS, DEEP), np.array([6, 0, 3, 1, 4], np.int32)
    stored = np.random.default_rng(1).integers(-128, 128, (PAGES, PAGE_SIZE, DEEP), np.int8)
    scales = normal(PAGES, PAGE_SIZE, seed=2) / 200
    cache = (stored * scales[..., None].astype(float))[table].reshape(KEYS, DEEP)
    weights = np.exp(queries @ cache.T)
    output, _, _ = run(print_module(paged_attention()), [queries, table, stored, scales], target)
    np.testing.assert_allclose(output, weights / weights.sum(1, keepdims=True) @ cache, atol=1e-5)
