"""What ops and encoders do, in the language of `jit.compiler`.

unpacking, expanding          stored blocks to registers, by the layouts of `quant`
activations, dots, tiles      the inner loops of a matrix product
matmul, routing, experts      the steps of products, and of a mixture of experts
panels, attention,            the cache of keys and values, and the steps that read it
score_terms, indexer
recurrence, runs, steps       the steps of the other nodes, with `functions` such as exp
tracing, encoders, low_rank   the kernels of a conversion
"""
