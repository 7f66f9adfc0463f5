"""Exports of JAX whose sizes are symbols. JAX refines each to a static program, once the sizes are known."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlocc.errors import UsageError

Shapes = Sequence[tuple[int, ...]]


class PolymorphicExport:
    """A `jax.export.Exported` with at least one symbol among the sizes of its arguments."""

    def __init__(self, exported: Any) -> None:
        from jax._src.export.shape_poly import all_dim_vars

        self.exported = exported
        self.symbols: list[str] = list(all_dim_vars(exported.in_avals))

    def shapes_for(self, sizes: Mapping[str, int]) -> Shapes:
        """The shapes of the arguments, given the value of each symbol."""
        if unknown := sizes.keys() - set(self.symbols):
            raise UsageError(f"the export has no size {min(unknown)!r}; it has {', '.join(self.symbols)}")
        if missing := [symbol for symbol in self.symbols if symbol not in sizes]:
            raise UsageError(f"the export needs a value for {', '.join(missing)}, as in --dim {missing[0]}=8")
        for symbol, size in sizes.items():
            if size < 1:
                raise UsageError(f"the size {symbol} must be at least 1, not {size}")
        return [
            tuple(dim if isinstance(dim, int) else int(dim._evaluate(dict(sizes))) for dim in aval.shape)
            for aval in self.exported.in_avals
        ]

    def text_for(self, shapes: Shapes) -> str:
        """The StableHLO for flat arguments of these shapes. A key's shape may have the axis of its words too."""
        import jax
        from jax._src.interpreters import mlir

        exported, avals = self.exported, self.exported.in_avals
        if len(shapes) != len(avals):
            raise UsageError(f"the program takes {len(avals)} arguments, not {len(shapes)}")

        def call(*flat: Any) -> Any:
            args, kwargs = exported.in_tree.unflatten(flat)
            return exported.call(*args, **kwargs)

        call.__name__ = exported.fun_name
        specs = [
            jax.ShapeDtypeStruct(shape[: aval.ndim] if _is_key(aval) else shape, aval.dtype)
            for shape, aval in zip(shapes, avals)
        ]
        platform = "hlocc" if "hlocc" in exported.platforms else exported.platforms[0]
        is_wide = any(aval.dtype.name.endswith(("t64", "x128")) for aval in (*avals, *exported.out_avals))
        try:
            with jax.enable_x64(is_wide):
                lowered = jax.jit(call, keep_unused=True).trace(*specs).lower(lowering_platforms=(platform,))
            module = mlir.refine_polymorphic_shapes(lowered.compiler_ir())
        except ValueError as error:
            expected = ", ".join(aval.str_short() for aval in avals)
            raise UsageError(
                f"the shapes {list(shapes)} do not fit the export's {expected}: {error}"
            ) from None
        return str(module.operation.get_asm(enable_debug_info=True))


def as_polymorphic(exported: Any) -> PolymorphicExport | None:
    export = PolymorphicExport(exported)
    return export if export.symbols else None


def _is_key(aval: Any) -> bool:
    return bool(aval.dtype.name.startswith("key<"))
