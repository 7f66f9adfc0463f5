"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.scan.lowering import lower_scan

FAMILY = Family(lowerings={"scan": lower_scan}, wrappable=("scan",))
