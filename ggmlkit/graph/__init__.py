"""A model's forward pass as a graph of ops, and the interpreter that defines what it computes."""

from .batch import Batch, Span
from .structure import Graph

__all__ = ["Batch", "Graph", "Span"]
