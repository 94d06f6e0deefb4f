"""What a family is made of: its settings, its table of weights, and the blocks of its layers."""

from .architecture import Architecture, Values
from .attention import SelfAttention, head_norms
from .blocks import IDENTITY, Block, Module
from .decoder import Decoder
from .experts import Experts, SharedExpert
from .feed_forward import FeedForward, GatedFeedForward
from .gpt import Gpt
from .heads import Embedding, LanguageHead
from .keys import Keys
from .mixture import Mixture
from .norms import LayerNorm, RmsNorm
from .packing import Packing
from .rope import Rope
from .rules import FolderRules, Gap, GgmlFile, GgufRules, Part, TokenizerRules
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Order, Weight, Weights

__all__ = [
    "IDENTITY",
    "Architecture",
    "Block",
    "Decoder",
    "Embedding",
    "Experts",
    "FeedForward",
    "FolderRules",
    "Gap",
    "GatedFeedForward",
    "GgmlFile",
    "GgufRules",
    "Gpt",
    "Keys",
    "LanguageHead",
    "LayerNorm",
    "Mixture",
    "Module",
    "Order",
    "Packing",
    "Part",
    "RmsNorm",
    "Rope",
    "SelfAttention",
    "SettingError",
    "SharedExpert",
    "TokenizerRules",
    "Transformer",
    "Values",
    "Weight",
    "Weights",
    "head_norms",
    "setting",
]
