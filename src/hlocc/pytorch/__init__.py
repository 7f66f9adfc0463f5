"""The PyTorch back end. Only this package imports torch.

backend          `torch.compile`'s entry point: AOTAutograd, with `decompositions` and `attention_ops`
graph            an FX graph as plain data, and its specialization for given sizes
pieces           splits a graph into modules and eager ops, through the table in `lowerings`
execution        runs those in order, and `launch` runs one module on torch's memory
export           the module of a `torch.export` program
"""
