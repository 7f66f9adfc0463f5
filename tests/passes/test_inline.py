import numpy as np
import pytest

from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.passes.inline import inline

BRANCHES = """
negated { x = f32[] parameter(0) ROOT y = f32[] negate(x) }
squared { x = f32[] parameter(0) ROOT y = f32[] multiply(x, x) }
"""


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("pred[] constant(true)", -2),
        ("pred[] constant(false)", 9),
        ("s32[] constant(0)", -2),
        ("s32[] constant(-1)", 9),
        ("s32[] constant(7)", 9),
    ],
)
def test_a_conditional_with_a_constant_selector_becomes_its_branch(selector, expected):
    module = parse(f"""{BRANCHES} ENTRY main {{
        a = f32[] parameter(0) b = f32[] parameter(1) n = {selector}
        ROOT c = f32[] conditional(n, a, b), branch_computations={{negated, squared}} }}""")
    inline(module)
    assert "switch" not in [inst.opcode for inst in module.entry.instructions]
    assert interpret(module, [np.float32(2), np.float32(3)]) == [expected]
