"""Runs a program's commands, in native code: the runner, its threads, its allocator and its GPU graphs."""
