"""What tests of the loop passes ask about an optimized program and its plan."""

import jax

from hlocc import frontend
from hlocc.driver import Compilation
from hlocc.options import Options
from hlocc.plan.steps import Copy
from hlocc.targets import parse_target


def compilation(function, *args, target="gfx942", donate=(), **options):
    module = frontend.read(jax.jit(function, donate_argnums=donate).lower(*args))
    return Compilation(module, parse_target(target), Options(**options))


def optimized(function, *args, **options):
    return compilation(function, *args, **options).optimized


def largest_outside_loops(module):
    """The elements of the largest array that the entry computes by itself."""
    free = ("parameter", "reshape", "get-tuple-element")
    return max(x.shape.size for x in module.entry.instructions if x.opcode not in free)


def steps_in_loops(plan):
    return [step for inner in plan.walk() if inner is not plan for step in inner.steps]


def copied_bytes(steps):
    return sum(step.writes[0].shape.nbytes for step in steps if isinstance(step.work, Copy))
