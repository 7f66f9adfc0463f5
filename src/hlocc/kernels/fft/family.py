"""What the pipeline takes from this family."""

from hlocc.codegen.emit import from_step_makers
from hlocc.kernels import Family
from hlocc.kernels.fft.steps import STEP_MAKERS

FAMILY = Family(lowerings=from_step_makers(STEP_MAKERS))
