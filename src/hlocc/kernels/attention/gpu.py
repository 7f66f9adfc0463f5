"""The GPU's attention kernels: the program's own loads, mask and weights, as the hooks of `templates.py`.

The row's maximum, the subtraction from it and the gradient kernels must all see the same logit: at 1e9, one unit
in the last place is a factor of e^64. So no product is contracted into an FMA, and all three kernels sum a score
with the same matrix instruction.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hlocc.dsl import TritonSource
from hlocc.dsl.triton import (
    Code,
    Hook,
    amd,
    apply_node,
    element_type,
    from_storage,
    index_expression,
    pointer_type,
)
from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import F32, U8
from hlocc.kernels.attention import templates
from hlocc.kernels.attention.form import (
    BATCH,
    DEPTH,
    KEY,
    MIN_SKIPPING_MAXIMUM,
    OTHER_AXIS,
    ROW,
    STATISTICS,
    TILE_ENDS,
    Form,
    Forward,
    Gradient,
    Matrix,
    Pair,
    batch_invariants,
    loop_invariants,
    matrices_along,
    pairs_of,
)
from hlocc.kernels.attention.tuning import (
    MAX_TESTED_BLOCKS,
    MAX_WHOLE_DEPTH,
    MIN_TILE,
    Tiles,
    branches_on_mask,
    padded,
)
from hlocc.kernels.fp8 import decoded
from hlocc.kernels.precision import TF32_UNBIASING, dot_precision, uses_tf32
from hlocc.loops.index import Index
from hlocc.loops.scalar import Node, loaded_nodes, reachable
from hlocc.plan.spec import TritonKernel
from hlocc.targets import Target

_AXIS_NAMES = {ROW: "row", KEY: "key"}
_STATISTIC_NAMES = dict(zip(STATISTICS, ("maximum", "total", "delta")))
_LOG2_E = math.log2(math.e)
_MAX_SCANNED_ROWS = 1024
_TF32_BITS = -1 << 13


@dataclass(frozen=True)
class TritonAttention(TritonKernel):
    """Attention or one of its gradients, on a GPU."""

    form: Form
    reads: tuple[DType, ...]
    writes: tuple[DType, ...]
    tiles: Tiles
    is_wide: bool  # positions need 64 bits
    uses_buffers: bool

    def emit(self, name: str, target: Target) -> TritonSource:
        form, tiles, program = self.form, self.tiles, _Program(self, target)
        programs = program.programs
        if isinstance(form, Forward):
            name, template = "attention", templates.FORWARD
        elif form.stored:
            name, template = "attention_bias_gradient", templates.MATRIX_GRADIENT
            programs = form.scores.batch // form.stored.repeats * math.prod(program.blocks.values())
        elif form.swept == KEY:
            name, template = "attention_query_gradient", templates.QUERY_GRADIENT
        else:
            name, template = "attention_key_gradient", templates.KEY_GRADIENT
        template.expand(program.code, program.hooks)
        pointers = [f"in{n}" for n in range(len(self.reads))] + [f"out{n}" for n in range(len(self.writes))]
        scalars = {"one": 1} if tiles.chunk else {}
        options: dict[str, int] = {"enable_fp_fusion": False}
        if target.matrix_unit == "mfma":
            options["matrix_instr_nonkdim"] = MIN_TILE
            options["waves_per_eu"] = tiles.occupancy
        return TritonSource(
            function=program.code.kernel(name, [*pointers, *scalars]),
            pointer_types=tuple(pointer_type(U8 if t.is_narrow else t) for t in self.reads + self.writes),
            scalars=tuple(scalars.values()),
            constants={},
            grid=(programs, 1, 1),
            warps=tiles.warps,
            stages=tiles.stages,
            backend_options=tuple(options.items()),
            uses_buffers=self.uses_buffers,
            is_plain=True,
        )


class _Scope(NamedTuple):
    """Where nodes are evaluated."""

    variables: dict[int, str]
    in_range: dict[int, str]  # a test for each variable that may pass the end of its axis
    values: dict[int, str]  # the nodes so far

    def inner(self) -> "_Scope":
        """The scope of a loop or branch, whose values end with it."""
        return self._replace(values=dict(self.values))

    def mask(self, *variables: int) -> str | None:
        return " & ".join(self.in_range[v] for v in variables if v in self.in_range) or None


class _Program:
    """The hooks of one kernel. `outer` holds what is computed before the sweep, and `tile` what is within it."""

    def __init__(self, spec: TritonAttention, target: Target) -> None:
        self.spec, self.form, self.scores, self.code = spec, spec.form, spec.form.scores, Code(target)
        self.swept, self.owned = swept, owned = spec.form.swept, OTHER_AXIS[spec.form.swept]
        self.sizes = {owned: spec.tiles.owned, swept: spec.tiles.swept}
        self.blocks = {axis: ceil_div(self.scores.extents[axis], size) for axis, size in self.sizes.items()}
        self.target, self.precision = target, dot_precision(target, self.scores.exact)
        self.programs = self.scores.batch * spec.form.splits * self.blocks[owned] * spec.tiles.parts
        self.index_type = "tl.int64" if spec.is_wide else "tl.int32"
        self.skip = self.scores.skip if 1 < self.blocks[swept] <= MAX_TESTED_BLOCKS else None
        self.mask = self.scores.mask if self.skip is not None and branches_on_mask(spec.form) else None
        self.matrices: dict[tuple[Matrix, int], str] = {}  # those that are loaded whole, by axis
        self.uniform: dict[int, str] = {}  # the values of the batch's invariants
        self.outer = self.tile = self._scope({owned: "[:, None]", swept: "[None, :]"})
        for axis, side in ((owned, "owned"), (swept, "swept")):
            self.outer.variables.update(zip(TILE_ENDS[axis], (f"first_{side}", f"last_{side}")))
        self.row_mask = self._scope({ROW: ""}).mask(ROW)
        self.hooks = self._hooks()

    def _hooks(self) -> dict[str, Hook]:
        form, scores, owned, swept = self.form, self.scores, self.owned, self.swept
        count = self.blocks[swept]
        sink = form.sink if isinstance(form, Forward) else None
        stored = form.stored if isinstance(form, Gradient) else None
        return {
            "rows": scores.rows,
            "all_rows": scores.batch * scores.rows,
            "batches": scores.batch,
            "group": min(self.spec.tiles.group, scores.batch),
            "splits": form.splits,
            "parts": self.spec.tiles.parts,
            "owns_rows": owned == ROW,
            "owned_extent": scores.extents[owned],
            "swept_extent": scores.extents[swept],
            "owned_blocks": self.blocks[owned],
            "swept_blocks": count,
            "tested_blocks": next_power_of_two(count),
            "tile_rows": self.sizes[ROW],
            "tile_keys": self.sizes[KEY],
            "tile_owned": self.sizes[owned],
            "tile_swept": self.sizes[swept],
            "scanned_rows": min(padded(scores.rows), _MAX_SCANNED_ROWS),
            "row_mask": str(self.row_mask),
            "index_type": self.index_type,
            "last_result": f"out{len(self.spec.writes) - 1}",
            "log2_e": _LOG2_E,
            "min_skipping_maximum": MIN_SKIPPING_MAXIMUM,
            "can_skip": self.skip is not None,
            "branches_on_mask": self.mask is not None,
            "has_products": bool(form.products),
            "normalized": isinstance(form, Forward) and form.normalized,
            "is_guarded": isinstance(form, Forward) and form.guard is not None,
            "has_sink": sink is not None,
            "sink": lambda: self._value(sink, self._scope({ROW: ""})),
            "repeats": stored.repeats if stored else 1,
            "stored_weight": lambda: self._value(stored.weight if stored else None, self.tile),
            "tile_mask": str(self.outer.mask(ROW, KEY)),
            "stores_delta": isinstance(form, Gradient) and form.output is not None,
            "phases": "tl.static_range(1)" if self.skip is None else f"range(tl.where(live < {count}, 2, 1))",
            "program_id": self._program_id,
            "find_own_block": self._find_own_block,
            "find_live_blocks": self._find_live_blocks,
            "skips": lambda: self._value(self.skip, self.outer),
            "mask_is_idle": lambda: self._value(self.mask.is_idle if self.mask else None, self.outer.inner()),
            "hoist_invariants": lambda: self._evaluate(loop_invariants(form), self.outer),
            "load_owned_matrices": lambda: self._load_matrices(owned),
            "load_swept_matrices": lambda: self._load_matrices(swept),
            "saved": self._saved,
            "row_delta": self._row_delta,
            "logit": self._logit,
            "branch_on_mask": self._branch_on_mask,
            "guard": self._guard,
            "zero_sums": self._zero_sums,
            "add_products": self._add_products,
            "store_sums": self._store_sums,
        }

    def _program_id(self) -> str:
        """Where tiles are skipped, programs differ in length, and their groups spread them over the dies."""
        dies = self.target.dies if self.scores.skip is None else 1
        return amd.program_id(self.code, dies, str(self.programs))

    def _find_own_block(self) -> None:
        templates.OWN_BLOCK.expand(self.code, self.hooks)
        self._evaluate(batch_invariants(self.form), self.outer)
        self.uniform = dict(self.outer.values)

    def _find_live_blocks(self) -> None:
        if self.skip is None:
            self.code.add(f"first, live = 0, {self.blocks[self.swept]}")
        else:
            templates.LIVE_BLOCKS.expand(self.code, self.hooks)

    def _saved(self, statistic: str) -> str:
        assert isinstance(self.form, Gradient)
        if statistic not in self.form.saved:
            return "None"
        address = f"in{self.form.saved[statistic]} + batch * {self.scores.rows} + row"
        return _load(address, self.row_mask, other=1.0)

    def _row_delta(self) -> str:
        assert isinstance(self.form, Gradient)
        if not (self.form.output and self.form.upstream):
            return self._saved("row-delta")
        output, gradient = self.form.output, self.form.upstream[0]
        # A deep head is read a part at a time, to fit the registers.
        width = self._part(output)[1] if output.depth > MAX_WHOLE_DEPTH else padded(output.depth)
        sums = []
        for start in range(0, output.depth, width):
            left, right = (self._matrix(matrix, ROW, (str(start), width)) for matrix in (output, gradient))
            # The delta cancels against `upstream`, so it takes the gradient as the matrix unit does.
            if self._is_truncated(gradient):
                right = f"({right}.to(tl.int32, bitcast=True) & {_TF32_BITS}).to(tl.float32, bitcast=True)"
            sums.append(f"tl.sum({left} * {right}.to(tl.float32), 1)")
        return self._unbiased(f"({' + '.join(sums)})", gradient)

    def _branch_on_mask(self) -> None:
        if mask := self.mask:
            unmasked = self._value(mask.kept, self.tile)
            hooks: dict[str, Hook] = {
                "unmasked": unmasked,
                "is_amd": self.target.vendor == "amd",
                "masked": lambda: self._value(mask.select, self.tile.inner()),
            }
            templates.MASK_BRANCH.expand(self.code, hooks)
            self.tile.values[mask.select] = "masked"

    def _logit(self) -> str:
        self._branch_on_mask()
        return self._padded(self._value(self.scores.logit, self.tile), "float('-inf')")

    def _guard(self) -> str:
        assert isinstance(self.form, Forward)
        guard = self._value(self.form.guard, self.outer.inner())
        return self._padded(f"{guard}.to(tl.int32) + tl.zeros({list(self.sizes.values())}, tl.int32)", "0")

    def _padded(self, tile: str, padding: str) -> str:
        """A tile with `padding` past the end of the swept axis."""
        mask = self.outer.mask(self.swept)
        return f"tl.where({mask}, {tile}, {padding})" if mask else tile

    # Matrix products

    def _is_truncated(self, matrix: Matrix) -> bool:
        is_wide = self.scores.nodes[matrix.element].dtype is F32
        return is_wide and uses_tf32(self.target, matrix.dtype, self.scores.exact)

    def _unbiased(self, product: str, *factors: Matrix) -> str:
        """A product with what TF32 takes from its factors on average put back. Rounding them would spill."""
        count = sum(map(self._is_truncated, factors))
        return f"({product} * {TF32_UNBIASING**count})" if count else product

    def _zero_sums(self) -> None:
        for number, product in enumerate(self.form.products):
            shape = [self.sizes[self.owned], self._part(product.factor)[1]]
            self.code.add(f"sum{number} = tl.zeros({shape}, tl.float32)")

    def _add_products(self) -> None:
        for number, (weight, factor, _) in enumerate(self.form.products):
            weights = self._padded(self._value(weight, self.tile), "0.0")
            weights = amd.dot_operand(self.code, weights, factor.dtype)
            if uses_tf32(self.target, factor.dtype, self.scores.exact):
                weights = f"{weights} * {TF32_UNBIASING}"
            factors, total = self._matrix(factor, self.swept, self._part(factor)), f"sum{number}"
            self.code.add(
                f"{total} = tl.dot({weights}, {factors}, {total}, input_precision='{self.precision}')"
            )

    def _store_sums(self) -> None:
        for number, (_, factor, position) in enumerate(self.form.products):
            scope, shape = self._matrix_scope(factor, self.owned, self._part(factor))
            size = self.scores.batch * self.scores.extents[self.owned] * factor.depth
            address = f"out{number} + split * {size} + {self._positions(position, self.owned, scope, shape)}"
            value = f"{self._unbiased(f'sum{number}', factor)}.to({element_type(self.spec.writes[number])})"
            self.code.add(f"tl.store({address}, {value}, {scope.mask(self.owned, DEPTH)})")

    def _dot(self, name: str, pair: Pair) -> str:
        """A tile of products over the depth."""
        if not self.spec.tiles.chunk:
            owned, swept = (self._matrix(pair[axis], axis) for axis in (self.owned, self.swept))
            return self.code.let(f"tl.dot({owned}, tl.trans({swept}), input_precision='{self.precision}')")
        chunk = min(self.spec.tiles.chunk, padded(pair[ROW].depth))
        hooks: dict[str, Hook] = {
            "total": name,
            "shape": str(list(self.sizes.values())),
            "depth": pair[ROW].depth,
            "chunk": chunk,
            "precision": self.precision,
            "owned": lambda: self._matrix(pair[self.owned], self.owned, ("offset", chunk)),
            "swept": lambda: self._matrix(pair[self.swept], self.swept, ("offset", chunk)),
        }
        templates.CHUNKED_DOT.expand(self.code, hooks)
        return name

    # Tiles of matrices. A span is where a run of a head's depth starts, and its length.

    def _part(self, matrix: Matrix) -> tuple[str, int]:
        """The span of this program's share of a product."""
        width = max(padded(matrix.depth) // self.spec.tiles.parts, MIN_TILE)
        return f"part * {width}", width

    def _load_matrices(self, axis: int) -> None:
        """Loads those along an axis, unless each product loads its own chunks. The swept axis starts a tile."""
        if axis == self.swept:
            self.tile = self.outer.inner()
        if not self.spec.tiles.chunk:
            for matrix in matrices_along(self.form, axis):
                self.matrices[matrix, axis] = self.code.let(self._matrix(matrix, axis))

    def _matrix(self, matrix: Matrix, axis: int, span: tuple[str, int] | None = None) -> str:
        """A tile that is zero past the ends of the matrix."""
        if (matrix, axis) in self.matrices:
            return self.matrices[matrix, axis]
        scope, shape = self._matrix_scope(matrix, axis, span or ("0", padded(matrix.depth)))
        node, mask = self.scores.nodes[matrix.element], scope.mask(axis, DEPTH)
        if node.op == "load" and node.index and not node.dtype.is_narrow:
            self._evaluate(list(node.needs()), scope)
            tile = _load(
                f"in{node.buffer} + {self._positions(node.index, axis, scope, shape)}", mask, other=0.0
            )
        else:
            tile = f"tl.broadcast_to({self._value(matrix.element, scope)}, {shape})"
            tile = f"tl.where({mask}, {tile}, 0.0)" if mask else tile
        return f"{tile}.to({element_type(matrix.dtype)})"

    def _matrix_scope(self, matrix: Matrix, axis: int, span: tuple[str, int]) -> tuple[_Scope, list[int]]:
        """The scope and the shape of a tile."""
        scope, (start, width) = self._scope({axis: "[:, None]"}), span
        scope.variables[DEPTH] = depth = f"({start} + tl.arange(0, {width}))[None, :]"
        if matrix.depth != padded(matrix.depth) or matrix.depth < MIN_TILE * self.spec.tiles.parts:
            scope.in_range[DEPTH] = f"({depth} < {matrix.depth})"
        return scope, [self.sizes[axis], width]

    def _positions(self, index: Index, axis: int, scope: _Scope, shape: list[int]) -> str:
        """An index for each element of a tile, even if it is the same along one side."""
        position = self._index(index, scope)
        return position if {axis, DEPTH} <= index.variables else f"{position} + tl.zeros({shape}, tl.int32)"

    # Nodes

    def _scope(self, subscripts: dict[int, str]) -> _Scope:
        extents, names = self.scores.extents, {a: _AXIS_NAMES[a] + text for a, text in subscripts.items()}
        in_range = {a: f"({name} < {extents[a]})" for a, name in names.items() if extents[a] % self.sizes[a]}
        return _Scope(names | {BATCH: "batch"}, in_range, dict(self.uniform))

    def _index(self, index: Index, scope: _Scope) -> str:
        variables = {v: f"{scope.variables[v]}.to({self.index_type})" for v in index.variables}
        loaded = {number: f"{scope.values[number]}.to({self.index_type})" for number in loaded_nodes(index)}
        return f"({index_expression(index, variables, loaded)})"

    def _value(self, number: int | None, scope: _Scope) -> str:
        """The value of a node. One that the op lacks appears only in a branch that Triton drops."""
        if number is None:
            return "None"
        self._evaluate([number], scope)
        return scope.values[number]

    def _evaluate(self, roots: list[int], scope: _Scope) -> None:
        for number in reachable(self.scores.nodes, roots, stop=scope.values):
            scope.values[number] = self._node(self.scores.nodes[number], scope)

    def _node(self, node: Node, scope: _Scope) -> str:
        code, args = self.code, [scope.values[arg] for arg in node.args]
        by_row = "[:, None]" if self.owned == ROW else "[None, :]"
        if pair := pairs_of(self.form).get(node.op):
            return code.let(self._unbiased(self._dot(node.op, pair), *pair.values()))
        if node.op in STATISTICS:
            return code.let(_STATISTIC_NAMES[node.op] + by_row)
        if node.op == "exponent" and isinstance(self.form, Forward):
            return "exponent"
        if node.op == "exponent":
            return code.let(f"tl.exp2(({args[0]} - maximum{by_row}) * {_LOG2_E})")
        if node.op == "divide" and self.scores.nodes[node.args[1]].op == "row-sum":
            return code.let(amd.quotient(code, *args))
        if node.op == "add" and any(self.scores.nodes[arg].op == "score" for arg in node.args):
            # Triton would start the score's sum from the other addend, which rounds differently.
            return code.let(f"tl.fma({args[0]}, 1.0, {args[1]})")
        if node.index is None:
            return apply_node(code, node, args, coarse=self.scores.query.dtype.bits == 16)
        position = self._index(node.index, scope)
        if node.op == "index":
            return code.let(f"({position} + tl.full([], 0, tl.int32)).to(tl.int32)")
        loaded = _load(f"in{node.buffer} + {position}", scope.mask(*sorted(node.index.variables)), other=0)
        if node.dtype.is_narrow:
            return code.let(decoded(code.let(loaded), node.dtype, self.target))
        return from_storage(code, loaded, node.dtype)


def _load(address: str, mask: str | None, other: float) -> str:
    return f"tl.load({address}, {mask}, {other})" if mask else f"tl.load({address})"
