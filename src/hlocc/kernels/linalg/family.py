"""What the pipeline takes from this family."""

from hlocc.fusion.per_example.regions import lower_per_example
from hlocc.kernels import Family
from hlocc.kernels.linalg import small
from hlocc.kernels.linalg.cholesky import lower_cholesky, lower_cholesky_panels
from hlocc.kernels.linalg.host import lower_lapack_call
from hlocc.kernels.linalg.lapack_calls import HANDLERS
from hlocc.kernels.linalg.lu import lower_lu
from hlocc.kernels.linalg.methods import METHODS, expand_factorization
from hlocc.kernels.linalg.qr_in_registers import lower_qr_panel
from hlocc.kernels.linalg.solve import lower_solve
from hlocc.kernels.linalg.tridiagonal_kernels import loop_on_cpu, lower_secular_roots, lower_tridiagonalize
from hlocc.kernels.linalg.vendor import lower_solver_call

FAMILY = Family(
    lowerings={
        "cholesky": lower_cholesky,
        "cholesky-panels": lower_cholesky_panels,
        "lapack-call": lower_lapack_call,
        "qr-panel": lower_qr_panel,
        "secular-roots": lower_secular_roots,
        "tridiagonalize": lower_tridiagonalize,
        "lu-panels": lower_lu,
        "triangular-solve": lower_solve,
        "solver-call": lower_solver_call,
        "solve-panels": lower_solve,
        **dict.fromkeys(small.OPCODES, lower_per_example),
    },
    expansions={
        **dict.fromkeys(METHODS, expand_factorization),
        **dict.fromkeys(("secular-roots", "tridiagonalize"), loop_on_cpu),
    },
    custom_calls=HANDLERS,
)
