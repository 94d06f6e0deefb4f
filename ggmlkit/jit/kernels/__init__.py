"""What ops and encoders do, in the language of `jit.compiler`.

unpacking, expanding          stored blocks to registers, by the layouts of `quant`
activations, dots, tiles      the inner loops of a matrix product
matmul, attention, experts,   the steps of a graph's nodes
recurrence, steps, functions
tracing, encoders, low_rank   the kernels of a conversion
"""
