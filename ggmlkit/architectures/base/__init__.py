"""What a family is made of, and the layers that families share."""

from .architecture import Architecture, GgmlFile, Names, Values
from .decoder import Decoder
from .gpt import Gpt
from .keys import Keys
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Layer, Weight, Weights

__all__ = [
    "Architecture", "Decoder", "GgmlFile", "Gpt", "Keys", "Layer", "Names", "SettingError", "Transformer", "Values",
    "Weight", "Weights", "setting",
]  # fmt: skip
