"""From a plan to thunks: merging launches, ordering steps and assigning buffers."""
