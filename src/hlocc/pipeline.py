"""Every pass, in the order that they run: those on HLO, and then those on the plan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hlocc import config
from hlocc.errors import InvalidProgramError, UsageError
from hlocc.fusion.per_example.regions import form_regions, lower_per_example
from hlocc.fusion.planner import fuse
from hlocc.ir import Module
from hlocc.ir.printer import print_module
from hlocc.ir.verifier import verify
from hlocc.kernels import all_families
from hlocc.kernels.attention.autotuning import autotune_attention
from hlocc.kernels.attention.match import fuse_attention, fuse_with_gradients, fusible_scores
from hlocc.kernels.attention.match.barriers import barriers_on_scores
from hlocc.kernels.convolution.select import select_convolutions
from hlocc.kernels.convolution.select.recognition import channels_last
from hlocc.kernels.matmul.select import select_matmuls
from hlocc.kernels.recurrence.select import select_recurrences
from hlocc.kernels.scatter.buckets import bucket_scatters
from hlocc.kernels.stencil.select import select_stencils
from hlocc.kernels.wrapping.match import wrap_kernels
from hlocc.passes.barriers import narrow_barriers
from hlocc.passes.callbacks import describe_callbacks
from hlocc.passes.cleanup import cse, dce
from hlocc.passes.collectives import combine_collectives, lower_collectives
from hlocc.passes.context import Context
from hlocc.passes.dumps import Dumps
from hlocc.passes.expand import expand
from hlocc.passes.ffi import describe_ffi_calls
from hlocc.passes.folding import fold_constants
from hlocc.passes.guarded_writes import WRITES, narrow_guards
from hlocc.passes.inline import inline
from hlocc.passes.layout import choose_layouts
from hlocc.passes.loops.bookkeeping import hoist_bookkeeping
from hlocc.passes.loops.fission import split_recurrent_loops
from hlocc.passes.loops.in_place import update_stacks_in_place
from hlocc.passes.loops.optimize import optimize_loops, unroll_loops
from hlocc.passes.loops.rematerialization import AttentionHooks, rematerialize
from hlocc.passes.loops.sinking import sink_invariants
from hlocc.passes.loops.slots import assign_slots
from hlocc.passes.online_softmax import merge_softmax_reductions
from hlocc.passes.prefetch import prefetch_gathers
from hlocc.passes.simplify import simplify
from hlocc.passes.small_products import keep_small_products_exact
from hlocc.passes.split_reductions import split_reductions
from hlocc.plan import calls
from hlocc.plan.builder import Lowering
from hlocc.plan.printer import print_plan
from hlocc.plan.steps import Plan
from hlocc.plan.verifier import InvalidPlanError, verify_plan
from hlocc.schedule.batching import batch_launches
from hlocc.schedule.bufferize import bufferize
from hlocc.schedule.heap import assign_buffers
from hlocc.schedule.horizontal import fuse_horizontally
from hlocc.schedule.order import schedule
from hlocc.schedule.overlap import overlap_collectives
from hlocc.schedule.pacing import pace_loops
from hlocc.schedule.persistent import form_persistent_kernels
from hlocc.targets import Target
from hlocc.timings import phase


class Pass(NamedTuple):
    run: Callable[[Module, Context], None]
    optional: bool


class PlanPass(NamedTuple):
    run: Callable[[Plan, Context], None]
    optional: bool
    gpu_only: bool = False
    implied_off_by: tuple[str, ...] = ()  # the passes that take this one with them when they are turned off


def _describe_host_calls(module: Module, context: Context) -> None:
    describe_callbacks(module, context)
    describe_ffi_calls(module)


def _expand(module: Module, context: Context) -> None:
    expand(module, context, all_families().expansions, all_families().custom_calls)


def _rematerialize(module: Module, context: Context) -> None:
    attention = AttentionHooks(partial(fuse_with_gradients, module=module, context=context), fusible_scores)
    rematerialize(module, context.target, attention if context.enables("attention") else AttentionHooks())


def _bucket_scatters(module: Module, context: Context) -> None:
    if context.target.is_gpu:
        bucket_scatters(module, context.target)


def _tidy(module: Module, context: Context) -> None:
    if context.enables("simplify"):
        simplify(module)
    dce(module)


def _on_loops(run: Callable[[Module, Context], None], *others: str) -> Pass:
    """Returns a pass that runs only on a module with loops or these other ops, and tidies up for the next."""

    def tidily(module: Module, context: Context) -> None:
        if module.has("loop", *others):
            run(module, context)
            _tidy(module, context)

    return Pass(tidily, optional=True)


def _on_gpu_loops(changes: Callable[[Module, Target], bool]) -> Pass:
    """Returns a pass for GPUs that `loops` takes with it when turned off, and that tidies up if it did anything."""

    def run(module: Module, context: Context) -> None:
        if context.target.is_gpu and context.enables("loops") and changes(module, context.target):
            _tidy(module, context)

    return Pass(run, optional=True)


PASSES = {
    "inline": Pass(lambda module, _: inline(module), optional=False),
    "callbacks": Pass(_describe_host_calls, optional=False),
    "collectives": Pass(lower_collectives, optional=False),
    "expand": Pass(_expand, optional=False),
    "constant-folding": Pass(fold_constants, optional=True),
    "small-products": Pass(
        lambda module, context: keep_small_products_exact(module, context.target), optional=True
    ),
    "per-example": Pass(form_regions, optional=True),
    "attention": Pass(fuse_attention, optional=True),
    "autotune-attention": Pass(autotune_attention, optional=True),
    "layout": Pass(lambda module, _: choose_layouts(module, channels_last), optional=True),
    "convolution": Pass(select_convolutions, optional=False),
    "matmul": Pass(select_matmuls, optional=False),
    "combine-collectives": Pass(combine_collectives, optional=True),
    "prefetch-gathers": Pass(prefetch_gathers, optional=True),
    "simplify": Pass(lambda module, _: simplify(module), optional=True),
    "barriers": Pass(lambda module, _: narrow_barriers(module, barriers_on_scores), optional=True),
    "guarded-writes": Pass(lambda module, _: narrow_guards(module), optional=True),
    "loops": _on_loops(optimize_loops),
    "stacks-in-place": _on_loops(lambda module, _: update_stacks_in_place(module), *WRITES),
    "hoist-bookkeeping": _on_loops(lambda module, _: hoist_bookkeeping(module)),
    "rematerialize": _on_loops(_rematerialize),
    "sink-invariants": _on_loops(lambda module, _: sink_invariants(module)),
    "loop-fission": _on_gpu_loops(split_recurrent_loops),
    "recurrences": _on_gpu_loops(select_recurrences),
    "stencils": _on_gpu_loops(select_stencils),
    "unroll-loops": _on_loops(unroll_loops),
    "slots": _on_loops(lambda module, _: assign_slots(module)),
    "bucket-scatters": Pass(_bucket_scatters, optional=True),
    "online-softmax": Pass(merge_softmax_reductions, optional=True),
    "split-reductions": Pass(split_reductions, optional=True),
    "prologue-epilogue": Pass(wrap_kernels, optional=True),
    "cse": Pass(lambda module, _: cse(module), optional=True),
    "dce": Pass(lambda module, _: dce(module), optional=True),
}

PIPELINE = (
    *("inline", "dce", "callbacks", "collectives", "expand", "small-products"),
    *("simplify", "constant-folding", "simplify", "cse", "dce"),
    # After folding, since a counted loop may lose its counter, and its condition then means nothing.
    *("barriers", "dce", "loops", "guarded-writes", "dce"),
    # These look for one slice of each stack in a trip, so unrolling comes after them.
    *("stacks-in-place", "hoist-bookkeeping", "rematerialize", "sink-invariants"),
    *("loop-fission", "recurrences", "stencils", "unroll-loops"),
    *("prefetch-gathers", "dce"),
    # Attention is found among plain dots, and a convolution may become one.
    *("attention", "autotune-attention"),
    # While products are plain dots, and slices dynamic.
    "per-example",
    *("slots", "layout", "convolution", "dce", "small-products", "matmul", "combine-collectives", "dce"),
    *("bucket-scatters", "online-softmax", "split-reductions", "simplify", "cse", "dce", "prologue-epilogue"),
)

# `fuse` makes the plan, and these follow.
PLAN_PASSES = {
    "batch-launches": PlanPass(lambda plan, _: batch_launches(plan), optional=True),
    # Before persistent kernels, which must not hold a wait.
    "pace-loops": PlanPass(lambda plan, _: pace_loops(plan), optional=True, gpu_only=True),
    "schedule": PlanPass(lambda plan, _: schedule(plan), optional=False),
    "overlap-collectives": PlanPass(lambda plan, _: overlap_collectives(plan), optional=True, gpu_only=True),
    "bufferize": PlanPass(lambda plan, _: bufferize(plan), optional=False),
    # These two see the copies, and no dependence that comes only from reusing scratch memory.
    "persistent-kernels": PlanPass(
        lambda plan, context: form_persistent_kernels(plan, context.target),
        optional=True,
        gpu_only=True,
        implied_off_by=("loops",),
    ),
    "horizontal-fusion": PlanPass(lambda plan, _: fuse_horizontally(plan), optional=True, gpu_only=True),
    "assign-buffers": PlanPass(lambda plan, context: assign_buffers(plan, context.target), optional=False),
}

# Parts of a required pass that can be turned off by name, with that pass.
OPTIONAL_PARTS = {
    "epilogues": "matmul",
    "bulk-copies": "matmul",
    "grouping": "fuse",
    "interleaving": "fuse",
    "loop-kernels": "fuse",
}
OPTIONAL_PASSES = [
    *(name for name, entry in PASSES.items() if entry.optional),
    *OPTIONAL_PARTS,
    *(name for name, entry in PLAN_PASSES.items() if entry.optional),
]


def require_known_passes(names: Sequence[str]) -> None:
    for name in names:
        if name == "fuse" or name in PLAN_PASSES or name in OPTIONAL_PARTS:
            raise UsageError(f"{name} cannot be listed, since a list holds only whole passes on HLO")
        if name not in PASSES:
            raise UsageError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")


def checked_pipeline(names: Sequence[str]) -> tuple[str, ...]:
    """Returns a user's own list of passes, which must still end in a module that can be compiled."""
    require_known_passes(names)
    required = [name for name in PIPELINE if not PASSES[name].optional]
    if [name for name in names if name in required] != required or names[0] != required[0]:
        raise UsageError(
            f"a pipeline must start with {required[0]}, and hold {','.join(required)} once each, in that order; "
            f"the optional passes are {', '.join(name for name in PASSES if name not in required)}"
        )
    if "prologue-epilogue" in names[:-1]:
        raise UsageError("prologue-epilogue can only be the last pass of a pipeline")
    return tuple(names)


def optimize(
    module: Module,
    context: Context,
    dumps: Dumps | None = None,
    after_pass: Callable[[str, Module], None] = lambda name, module: None,
) -> Module:
    """Returns a copy of `module` that holds only core ops. `after_pass` sees that copy as each pass leaves it."""
    options = context.options
    for name in options.disable_passes:
        if name not in OPTIONAL_PASSES:
            raise UsageError(
                f"cannot disable the pass {name!r}; the optional passes are {', '.join(OPTIONAL_PASSES)}"
            )
    result = Module(module.name, module.entry, module.donations, module.replicas, module.partitions)
    result.expendable = module.expendable
    dumps, text = dumps or Dumps(module.name), partial(print_module, result, locations=True)
    dumps.write("before_optimizations", text)
    pipeline = options.pipeline or PIPELINE
    for number, name in enumerate(pipeline):
        if name not in options.disable_passes:
            with phase(f"passes/{name}"):
                PASSES[name].run(result, context)
            after_pass(name, result)
            dumps.after_pass(number, name, text)
            if config.VERIFY_PASSES.get():
                _verify_after(name, result, core={"collectives", "expand"} <= set(pipeline[: number + 1]))
    dumps.write("after_optimizations", text)
    return result


def lowerings() -> dict[str, Lowering]:
    """By opcode, how each op that does not fuse becomes steps."""
    return calls.LOWERINGS | {"per-example": lower_per_example} | dict(all_families().lowerings)


def plan_module(
    module: Module,
    context: Context,
    dumps: Dumps | None = None,
    before_pass: Callable[[str, Plan], None] = lambda name, plan: None,
) -> Plan:
    """Returns the steps that compute an optimized module, in order and with their memory."""
    dumps = dumps or Dumps(module.name)
    first = len(context.options.pipeline or PIPELINE)
    with phase("plan/fuse"):
        plan = fuse(module, context, lowerings())
    _after_plan_pass(plan, first, "fuse", dumps)
    for number, (name, entry) in enumerate(PLAN_PASSES.items(), first + 1):
        if context.enables(name, *entry.implied_off_by) and (context.target.is_gpu or not entry.gpu_only):
            before_pass(name, plan)
            with phase(f"plan/{name}"):
                entry.run(plan, context)
            _after_plan_pass(plan, number, name, dumps)
    return plan


def _after_plan_pass(plan: Plan, number: int, name: str, dumps: Dumps) -> None:
    dumps.after_pass(number, name, partial(print_plan, plan))
    if config.VERIFY_PASSES.get():
        try:
            verify_plan(plan)
        except InvalidPlanError as error:
            raise AssertionError(f"the pass {name} left an invalid plan: {error}") from error


def _verify_after(name: str, module: Module, core: bool) -> None:
    """Verifies the module. One that a pass broke is hlocc's fault, so the error is not a user's error."""
    try:
        verify(module, core=core)
    except InvalidProgramError as error:
        raise AssertionError(f"the pass {name} left invalid IR: {error}") from error
