"""What the reports say of a kernel: the bytes that it touches, and the line that it comes from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlocc.cli.analysis import Analysis, main_location, work_of
from hlocc.cli.work import bytes_moved
from hlocc.driver import Compilation
from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.targets import parse_target

LAYERS, SIDE = 50, 256


def analysed(text):
    return Analysis(Compilation(parse(text), parse_target("cpu"), Options()))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.astype(x.dtype),
        lambda x, w: jnp.cumsum(w * 2, 1),
        lambda x, w: w.astype(x.dtype).T.sum(0),
    ],
)
def test_only_one_layer_of_a_stack_counts(use):
    def function(x, stack, layer):
        return use(x, lax.dynamic_index_in_dim(stack, layer, 1, False, allow_negative_indices=False))

    args = np.ones((2, SIDE), jnp.bfloat16), np.ones((SIDE, LAYERS, SIDE), np.float32), np.int32(0)
    analysis = analysed(jax.jit(function).lower(*args).as_text())
    moved = sum(bytes_moved(thunk, analysis) for thunk in work_of(analysis.program))
    assert 1 <= moved / args[1][:, 0].nbytes <= 2.1


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
@pytest.mark.parametrize("caller", ["/home/me/model.py", "/usr/lib/site-packages/model.py"])
def test_the_users_line_comes_before_a_librarys(caller, dialect):
    scope = {"lax": lax}
    exec(compile("def layer(x):\n    return lax.exp(x)", "/usr/lib/site-packages/layers.py", "exec"), scope)
    exec(compile("\n\ndef model(x):\n    return layer(x)", caller, "exec"), scope)
    text = jax.jit(scope["model"]).lower(np.ones(8, np.float32)).as_text(dialect, debug_info=True)
    (thunk,) = work_of(analysed(text).program)
    assert main_location(thunk).startswith(f"{caller}:4" if "home" in caller else __file__)
