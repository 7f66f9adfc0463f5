"""Bounded dynamic shapes, such as `f32[<=8]`, which run by padding.

An array keeps the shape of its bounds, and the sizes of its dynamic axes travel beside it as scalars. What lies in
the padding is unspecified, so an op that would mix it with real elements first puts something harmless there:

    x = f32[<=8] set-dimension-size(a, n), dimensions={0}      masked = select(iota < n, a, zero)
    y = f32[] reduce(x, zero), to_apply=add               ->   y = reduce(masked, zero), to_apply=add

| Module | Holds |
| --- | --- |
| `syntax` | What both readers make of bounds, and of the custom calls that state sizes |
| `values` | An array with its sizes |
| `movement`, `combining` | The rule for each op. One without a rule cannot take a dynamic axis |
| `padder` | Applies the rules, through tuples, calls, loops and branches |
"""
