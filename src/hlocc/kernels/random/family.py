"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.random.state import lower_random_state

FAMILY = Family(lowerings={"rng-get-and-update-state": lower_random_state})
