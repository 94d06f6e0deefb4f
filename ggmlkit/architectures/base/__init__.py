"""What a family is made of, and the layers that families share."""

from .architecture import Architecture, GgmlFile, Names, Values
from .decoder import Decoder
from .gpt import Gpt
from .keys import Keys
from .mixture import Mixture, WithSharedExpert
from .packing import Packing
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Layer, Weight, Weights

__all__ = [
    "Architecture", "Decoder", "GgmlFile", "Gpt", "Keys", "Layer", "Mixture", "Names", "Packing", "SettingError",
    "Transformer", "Values", "Weight", "Weights", "WithSharedExpert", "setting",
]  # fmt: skip
