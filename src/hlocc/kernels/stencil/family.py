"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.stencil.select import lower_stencil

FAMILY = Family(lowerings={"stencil": lower_stencil})
