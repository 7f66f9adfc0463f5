"""Every op that a program may hold. Each is a class that declares its attributes, shape rule and traits.

Ops have HLO's names and meanings, and the few that HLO lacks are explained where they are declared. An
`InternalOp` is declared by the kernel family that runs it.
"""

# ruff: noqa: F403
from hlocc.ir.ops.base import *
from hlocc.ir.ops.collective import *
from hlocc.ir.ops.control import *
from hlocc.ir.ops.dynamic import *
from hlocc.ir.ops.elementwise import *
from hlocc.ir.ops.indexing import *
from hlocc.ir.ops.linalg import *
from hlocc.ir.ops.movement import *
from hlocc.ir.ops.random import *
from hlocc.ir.ops.reduction import *
from hlocc.ir.ops.sharding import *
