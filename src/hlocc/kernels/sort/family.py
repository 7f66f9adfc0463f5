"""What the pipeline takes from this family."""

from hlocc.codegen.emit import from_step_makers
from hlocc.kernels import Family
from hlocc.kernels.sort.sort_steps import sort_steps
from hlocc.kernels.sort.topk_steps import topk_steps

FAMILY = Family(lowerings=from_step_makers({"sort": sort_steps, "topk": topk_steps}))
