"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.recurrence.select import lower_recurrence

FAMILY = Family(lowerings={"recurrence": lower_recurrence})
