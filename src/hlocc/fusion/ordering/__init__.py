"""The steps of sort, top-k, scan and sorted scatter. Each is a few kernels, which `codegen.ordering` emits."""

from hlocc.fusion.ordering.runs import runs_steps
from hlocc.fusion.ordering.scan import scan_steps
from hlocc.fusion.ordering.sort import sort_steps
from hlocc.fusion.ordering.topk import topk_steps
from hlocc.fusion.steps import StepMaker

STEP_MAKERS: dict[str, StepMaker] = {
    "sort": sort_steps,
    "topk": topk_steps,
    "scan": scan_steps,
    "sorted-scatter": runs_steps,
}
