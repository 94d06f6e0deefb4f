"""Choosing codes by what the model computes. It works on the graph, so it knows no architecture.

text                    the sequences to calibrate on, which the model can write itself
backward, sensitivity   a backward pass, and how much the model minds an error in each product
stages, activations     the graph cut at each product, and every sequence's values at such a cut
statistics              what a matrix's inputs are like, and how far they have drifted
groups, rounding, tiers the codes of some columns, of some rows, and of a whole matrix
student, layerwise      the rounded model so far, and the walk through the layers that makes it
tuning                  a factor for each row, which follows the gradient of the whole model
sizing                  each matrix's type, for a budget
imatrix                 llama-imatrix's files
procedure, effort       all of those in turn, with their progress, and how far each goes
saved, resuming         finished steps on disk, and which of them a run may go on from
cost, scratch           what a run will need, and its temporary files
"""
