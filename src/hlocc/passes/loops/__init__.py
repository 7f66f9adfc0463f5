"""Passes that see through loops. docs/internals/loops.md describes them."""
