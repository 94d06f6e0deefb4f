"""LoRA adapters: each kind read as changes to a base, and those merged lazily, run unmerged, or
written for llama.cpp.

peft, mlx, llama_cpp    readers, which give `changes`
places                  which of the base's tensors and rows a change falls on
merging, adapted        the merged model, and the rows of one of its matrices
towers                  the changes to its parts for images and sound
unmerged                the same model as a graph that keeps base and adapter apart
export                  llama.cpp's adapter
"""

from .alone import base_location, refuse_alone
from .export import as_gguf
from .merging import merged
from .unmerged import unmerged

__all__ = ["as_gguf", "base_location", "merged", "refuse_alone", "unmerged"]
