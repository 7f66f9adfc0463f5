"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.wrapping.op import lower_wrapped

FAMILY = Family(lowerings={"wrapped": lower_wrapped})
