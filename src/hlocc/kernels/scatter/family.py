"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.scatter.expand import expand_scatter
from hlocc.kernels.scatter.segmented import lower_sorted_scatter

FAMILY = Family(lowerings={"sorted-scatter": lower_sorted_scatter}, expansions={"scatter": expand_scatter})
