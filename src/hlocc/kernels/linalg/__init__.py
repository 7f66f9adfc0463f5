"""Factorizations and triangular solves."""
