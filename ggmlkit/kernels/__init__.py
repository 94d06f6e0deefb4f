"""Machine code on raw bytes, written in Python and compiled by LLVM. docs/kernels.md is the guide.

vectors, control, arrays, isa           the language: values, loops, memory, instruction sets
compiler, assembler, caching            from a function in that language to machine code, and to the disk
unpacking, expanding                    stored blocks to registers, by the layouts of `quant`
activations, dots, tiles                the kernels of a matrix product
tracing, encoders, low_rank             the kernels of a conversion
steps, functions, matmul, attention,    what a graph's nodes do
experts, recurrence
work, program, threads                  running a list of steps on several threads
"""
