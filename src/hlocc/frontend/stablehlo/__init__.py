"""StableHLO, CHLO and Shardy, in the text form of MLIR."""
