"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.linalg.cholesky import lower_cholesky, lower_cholesky_panels
from hlocc.kernels.linalg.host import lower_lapack_call
from hlocc.kernels.linalg.lapack_calls import HANDLERS
from hlocc.kernels.linalg.lu import lower_lu
from hlocc.kernels.linalg.methods import METHODS, expand_factorization
from hlocc.kernels.linalg.small import lower_householder_product, lower_jacobi, lower_qr
from hlocc.kernels.linalg.solve import lower_solve
from hlocc.kernels.linalg.vendor import lower_solver_call

FAMILY = Family(
    lowerings={
        "cholesky": lower_cholesky,
        "cholesky-panels": lower_cholesky_panels,
        "small-householder-product": lower_householder_product,
        "jacobi-sweeps": lower_jacobi,
        "lapack-call": lower_lapack_call,
        "lu-panels": lower_lu,
        "small-qr": lower_qr,
        "triangular-solve": lower_solve,
        "solver-call": lower_solver_call,
        "solve-panels": lower_solve,
    },
    expansions=dict.fromkeys(METHODS, expand_factorization),
    custom_calls=HANDLERS,
)
