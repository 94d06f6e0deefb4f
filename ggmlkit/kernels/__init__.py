"""Numba code on raw bytes. Importing this package costs nothing; its modules import Numba.

vectors, isa, compiler      the means: vector values, instruction sets, compiling and caching
unpacking, products         vector kernels, generated from the layouts of `quant`
expanding                   unpacking for the types that have no layout
tracing, encoders           vector kernels for quantising
steps, matmul, attention,   what a graph's nodes do, as plain Numba functions
experts, recurrence
program                     running a list of steps on several threads
"""
