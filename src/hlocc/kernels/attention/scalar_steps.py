"""What the attention emitters need to know of the steps that compute a tile."""

from collections.abc import Container, Iterable, Sequence

from hlocc.kernels.attention.form import KEY, ROW, Step

STATISTICS = ("row-maximum", "row-sum", "row-delta")


def needed(steps: Sequence[Step], roots: Iterable[int], known: Container[object] = ()) -> list[int]:
    """The steps that `roots` take beyond those that are known, in order."""
    wanted = {root for root in roots if root not in known}
    for number in reversed(range(len(steps))):
        if number in wanted:
            wanted.update(arg for arg in steps[number].args if arg not in known)
    return sorted(wanted)


def invariant(steps: Sequence[Step], roots: Iterable[int], variable: int) -> list[int]:
    """The steps of `roots` that do not change along ROW or KEY."""
    varying: set[int] = set()
    for number, step in enumerate(steps):
        if step.op in ("index", "load"):
            own = (step.attr if step.op == "index" else step.attr[1]).variables
        else:
            own = {ROW} if step.op in STATISTICS else {ROW, KEY} if step.op in ("score", "upstream") else ()
        if variable in own or not varying.isdisjoint(step.args):
            varying.add(number)
    return [number for number in needed(steps, roots) if number not in varying]
