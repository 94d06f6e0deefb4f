"""Choosing codes by what the model computes. It works on the graph, so it knows no architecture.

text                    the sequences to calibrate on, which the model can write itself
stages, activations     the graph cut at each product, and every sequence's values at such a cut
statistics              what a matrix's inputs are like, and how far they have drifted
rounding                one matrix's codes
layerwise               the walk through the model that joins those
sizing                  each matrix's type, for a budget
imatrix                 llama-imatrix's files
procedure               all of those in turn, with their progress
cost, scratch           what a run will need, and its temporary files
"""
