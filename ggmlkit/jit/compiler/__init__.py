"""The language of the kernels, and its way to machine code.

vectors, control, arrays, work    values, loops, memory, and what a step is told of its task
isa                               instruction sets
routines, assembler, caching      from a function in that language to machine code, and to the disk
"""
