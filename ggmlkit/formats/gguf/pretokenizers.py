"""What each value of `tokenizer.ggml.pre` stands for.

Where llama.cpp approximates a pattern, this is the original.
"""

from typing import NamedTuple

from ...checkpoint.vocabulary import SPACE, Kind
from ...text.normalisers import LOWERCASE, NO_JOINERS, SINGLE_SPACES, SPACED_LINES
from ...text.splits import (
    CONTRACTIONS,
    DIGIT,
    GPT2,
    GPT4O,
    LEAD,
    LLAMA3,
    LOWER,
    QWEN2,
    QWEN35,
    SPACES,
    TEKKEN,
    UPPER,
)


class Rule(NamedTuple):
    splits: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # where no key says
    kind: Kind = "bpe"
    normalisers: tuple[str, ...] = ()


_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # digits in threes, counted from the right
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_WORDS = rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
_PUNCTUATION = r"[\p{P}\$\+<=>\^~\|"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_ASCII_PUNCTUATION = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
_DEEPSEEK3_WORDS = (
    _ASCII_PUNCTUATION + r"[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
)
_DEEPSEEK3 = _DEEPSEEK3_WORDS + r"[\r\n]*|" + SPACES
# DeepSeek's first rule lists its letters: those that have case, but for these.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_LISTED = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]"
_DEEPSEEK = (
    r"[\r\n]", rf"\s?{_LISTED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+$", _HAN_AND_HANGUL,
    DIGIT + "+",
)  # fmt: skip
_LAST_SPACES = (
    "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")) + r"|\s"
)
_UNSPACED_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|"
    + _HAN_AND_KANA
)
_KIMI_WORDS = _CASED_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
_CHAMELEON = (
    "<sentinel:[0-9]+>",
    "IMGIMG[A-I]{1,4}Z",
    r"[\t\n]|    |  ",
    DIGIT,
    r"[\p{P}!-/:-@\[-`{-~]",
    GPT2,
)
_WORDS = r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"
_PHRASE = LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"
_ONE_BREAK = SPACES.replace(r"[\r\n]+", r"[\r\n]")

GEMMA4 = "gemma4"
SOPRANO = "soprano"
WHITESPACE = "whitespace"
DEFAULT = Rule((_PUNCTUATION + "]+", GPT2, DIGIT + "+", "[0-9][0-9][0-9]"))
# Of the names for one rule, the first is written.
_RULES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Rule(
        (LLAMA3,), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": Rule((LLAMA3,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Rule((DIGIT, GPT2)),
    "gpt-2 phi-2 mpt olmo jais jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum "
    "modern-bert jina-v1-en jina-v2-code roberta-bpe exaone4 trillion granite-docling": Rule(
        (GPT2,)
    ),
    "qwen2 stablelm2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez hunyuan solar-open "
    "grok-2": Rule((QWEN2,)),
    "qwen35": Rule((QWEN35,)),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Rule((GPT4O,)),
    "tekken pixtral": Rule((TEKKEN,), True, True),
    "tekken-num3": Rule(
        (TEKKEN.replace(r"|\p{N}|", rf"|{_THOUSANDS}|\p{{N}}{{1,2}}|"),), True, True
    ),
    "glm4 glm5": Rule((LLAMA3,), True),
    "granite-embed-multi-97m inkling2": Rule((GPT4O,), True),
    "afmoe": Rule((_THOUSANDS, _UNSPACED_SCRIPTS, _DEEPSEEK3)),
    "bailingmoe bailingmoe2 llada-moe": Rule((QWEN2.replace(SPACES, _ONE_BREAK),)),
    "bloom poro-chat gpt3-finnish": Rule((_BLOOM,)),
    "chameleon": Rule(_CHAMELEON, add_bos=True),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, DIGIT)),
    "deepseek-llm": Rule(_DEEPSEEK),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Rule((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "exaone-moe": Rule((rf"{CONTRACTIONS}|{_PHRASE}|{DIGIT}|{_SYMBOLS}[\r\n/]?|{_ONE_BREAK}",)),
    "falcon": Rule((_PUNCTUATION + "`]+", GPT2, "[0-9][0-9][0-9]")),
    "flint": Rule(
        (_THREE_DIGITS, _HAN_AND_KANA, _CASED_WORDS + r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES)
    ),
    "jais-2": Rule((LLAMA3.replace(r"\s+(?!\S)|\s+", _LAST_SPACES),)),
    "k2-horizon": Rule((LLAMA3.replace(r"\p{L}+", "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "kimi-k2": Rule((rf"\p{{Han}}+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{SPACES}",)),
    "laguna": Rule((r"[^\n]+|\n+", QWEN2)),
    "minicpm5": Rule((_THREE_DIGITS, LLAMA3.replace("{1,3}", "+")), True),
    "nemotron-3.5-embed": Rule((TEKKEN,), True, True, normalisers=(NO_JOINERS,)),
    "seed-coder": Rule((QWEN2.replace(r"]+[\r\n]*", "]+"),)),
    "spark2_5": Rule(
        (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3_WORDS + r"|[\r\n]|\s+(?!\S)|\s+", DIGIT)
    ),
    "superbpe": Rule((DIGIT + "+", _THOUSANDS)),
    "tiny_aya cohere2moe": Rule((r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O)),
    "ufakzeka": Rule((QWEN2.removeprefix(CONTRACTIONS + "|"),)),
    "viking": Rule((_BLOOM, DIGIT)),
    "youtu": Rule((_YOUTU_SCRIPTS, GPT4O.replace("{1,3}", "")), True),
    "zonos3": Rule((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    # These do not spell text as bytes.
    f"{GEMMA4} granite-embed-multi-311m": Rule((), add_bos=True, kind="sentencepiece"),
    "sarvam-moe domyn-small": Rule((), kind="sentencepiece"),
    "mmbert": Rule(
        (rf"\n+|{SPACE}[^\n{SPACE}]*",), kind="sentencepiece", normalisers=(SPACED_LINES,)
    ),
    SOPRANO: Rule((DIGIT, _WORDS), kind="characters", normalisers=(LOWERCASE, SINGLE_SPACES)),
    WHITESPACE: Rule((r"\S+",), kind="characters"),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
USUAL = ", ".join(names.split()[0] for names in list(_RULES)[:8])
# There <mask> has lstrip.
STRIP_BEFORE_MASK = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert")
