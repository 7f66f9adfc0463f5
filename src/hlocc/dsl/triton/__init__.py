"""Triton kernels: a template for the algorithm, and the scalar IR and indices as text for its hooks.

Only `Code.kernel` imports Triton, so passes may ask what the renderer `supports`.
"""

from hlocc.dsl.triton.formats import element_type, pointer_type, register_type
from hlocc.dsl.triton.scalar_ops import (
    apply_function,
    apply_node,
    from_storage,
    index_expression,
    literal,
    rounded,
    supports,
)
from hlocc.dsl.triton.template import Code, Hook, Template

__all__ = [
    "Code",
    "Hook",
    "Template",
    "apply_function",
    "apply_node",
    "element_type",
    "from_storage",
    "index_expression",
    "literal",
    "pointer_type",
    "register_type",
    "rounded",
    "supports",
]
