"""What the pipeline takes from this family."""

from hlocc.fusion.per_example.regions import lower_per_example
from hlocc.kernels import Family
from hlocc.kernels.linalg import small
from hlocc.kernels.linalg.cholesky import lower_cholesky, lower_cholesky_panels
from hlocc.kernels.linalg.host import lower_lapack_call
from hlocc.kernels.linalg.lapack_calls import HANDLERS
from hlocc.kernels.linalg.lu import lower_lu
from hlocc.kernels.linalg.methods import METHODS, expand_factorization
from hlocc.kernels.linalg.solve import lower_solve
from hlocc.kernels.linalg.vendor import lower_solver_call

FAMILY = Family(
    lowerings={
        "cholesky": lower_cholesky,
        "cholesky-panels": lower_cholesky_panels,
        "lapack-call": lower_lapack_call,
        "lu-panels": lower_lu,
        "triangular-solve": lower_solve,
        "solver-call": lower_solver_call,
        "solve-panels": lower_solve,
        **dict.fromkeys(small.OPCODES, lower_per_example),
    },
    expansions=dict.fromkeys(METHODS, expand_factorization),
    custom_calls=HANDLERS,
)
