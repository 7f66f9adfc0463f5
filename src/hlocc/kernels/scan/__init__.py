"""Prefix scans. Other families may use `add_scan`."""

from hlocc.kernels.scan.lowering import add_scan

__all__ = ["add_scan"]
