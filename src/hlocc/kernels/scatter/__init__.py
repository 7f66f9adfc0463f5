"""Scatters without atomics."""
