"""Shapes, instructions and ops. Arrays are always row-major; the IR has no layouts."""

from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Literal, Location, Module
from hlocc.ir.shape import Shape

__all__ = ["Computation", "DType", "Instruction", "Literal", "Location", "Module", "Shape"]
