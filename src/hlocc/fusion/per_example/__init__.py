"""Per-example kernels: a part of a program in which the examples of a batch never read each other's values.

That is what `vmap` makes of a small solver. On a GPU a team of threads takes an example through all
of it, loops and factorizations included, and keeps its arrays in LDS. On the CPU a lane of the vectors does.

    regions.py     the pass, which finds such parts
    ownership.py   which elements of each array are an example's own
    early_exit.py  whether an example may leave a loop that runs while any of them wants to
    runs.py        short runs of a loop that has no limit, or a very high one
    cost.py        whether an op is faster inside such a kernel
    lowering.py    a region as the steps of `steps.py`
    memory.py      where each array lies
    sizing.py      how many threads an example gets
    kernel.py      the code, in terms of `team.py`
"""
