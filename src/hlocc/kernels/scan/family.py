"""What the pipeline takes from this family."""

from hlocc.codegen.emit import from_step_makers
from hlocc.kernels import Family
from hlocc.kernels.scan.steps import scan_steps

FAMILY = Family(lowerings=from_step_makers({"scan": scan_steps}))
