"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.sort.lowering import expand_large_topk, lower_sort, lower_topk

FAMILY = Family(
    lowerings={"sort": lower_sort, "topk": lower_topk},
    expansions={"topk": expand_large_topk},
    wrappable=("topk",),
)
