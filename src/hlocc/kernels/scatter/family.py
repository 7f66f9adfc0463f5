"""What the pipeline takes from this family."""

from hlocc.codegen.emit import from_step_makers
from hlocc.kernels import Family
from hlocc.kernels.scatter.steps import runs_steps

FAMILY = Family(lowerings=from_step_makers({"sorted-scatter": runs_steps}))
