"""The jit backend: machine code on raw bytes, written in Python and compiled by LLVM.

backend, binding, placement    a graph as programs over buffers and the weights where they lie
compiler/                      the language of the kernels, and its way to machine code
kernels/                       what ops and encoders do, in that language
runtime/                       running a program on several threads

docs/kernels.md is the guide.
"""
