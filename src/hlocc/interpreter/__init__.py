"""The NumPy meaning of every op: the oracle for compiled code, and the constant folder's engine.

It shares no code with the passes, so that a wrong expansion cannot agree with itself.
"""

from hlocc.interpreter.machine import evaluate, interpret

__all__ = ["evaluate", "interpret"]
