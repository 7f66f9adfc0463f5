"""Collectives over several devices: NCCL or RCCL between GPUs, and MPI, Gloo or threads between CPUs."""

from hlocc.runtime.collectives.members import Link, LocalMember, Member, local_team, run_together
from hlocc.runtime.collectives.mpi import world
from hlocc.runtime.collectives.steps import NAME, Collectives

__all__ = ["NAME", "Collectives", "Link", "LocalMember", "Member", "local_team", "run_together", "world"]
