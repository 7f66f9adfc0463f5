"""Layout assignment: keeps the values between convolutions in the order in which those read and write them."""

from hlocc.ir import Module
from hlocc.passes.cleanup import cse, dce
from hlocc.passes.layout.assignment import assign_layouts
from hlocc.passes.layout.rewriting import with_layouts
from hlocc.passes.layout.ties import AxisOrders
from hlocc.passes.simplify import simplify


def choose_layouts(module: Module, best_orders: AxisOrders) -> None:
    if layouts := assign_layouts(module, best_orders):
        module.entry = with_layouts(module.entry, layouts, best_orders)
        simplify(module)
        cse(module)
        dce(module)
