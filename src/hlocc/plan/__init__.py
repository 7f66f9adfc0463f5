"""The plan: the IR of steps on tensors, between HLO and thunks."""
