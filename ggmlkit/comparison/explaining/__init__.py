"""`--explain`: why a model behaves otherwise than its reference, stage by stage.

steps                       the stages, in the order in which a message passes them
sides, findings, mending    the two models, what a stage finds, and the command that mends it
template, tokens, stops     the text stages, on the conversations of `probes`
framing                     what an embedder puts around its texts
config, weights             with `rounding`, which a type explains, and `changes`, which it does not
activations, replies        where the computations part, and the loss on a user's own replies
towers                      the settings and weights with which they see a picture
runtime, servers            a running llama-server or Ollama
"""

from .findings import Explanation, Finding
from .steps import explain

__all__ = ["Explanation", "Finding", "explain"]
