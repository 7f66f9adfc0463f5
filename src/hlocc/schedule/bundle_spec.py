"""The description of small, independent kernels that share one launch, each on blocks of its own."""

from typing import NamedTuple

from hlocc.schedule.resident_spec import Run


class Bundle(NamedTuple):
    """No member writes what another reads or writes, and no two have an argument in common."""

    first_written: int
    members: tuple[Run, ...]
