"""The patterns by which byte-level tokenizers cut text into words."""

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
TEKKEN = (
    rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES
)
GPT4O = "|".join([
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?", rf"{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES,
])  # fmt: skip
# No text lies between their matches.
MATCH_EVERYTHING = (GPT2, LLAMA3, QWEN2, QWEN35, TEKKEN, GPT4O)

_SYNONYMS = {
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": CONTRACTIONS,
    "'(?i:[sdmt]|ll|ve|re)": CONTRACTIONS,
    "'(?:[sdmt]|ll|ve|re)": "'s|'t|'re|'ve|'m|'ll|'d",
    "\r": r"\r",
    "\n": r"\n",
}


def canonical(pattern: str) -> str:
    """One spelling for patterns that mean the same."""
    for spelling, usual in _SYNONYMS.items():
        pattern = pattern.replace(spelling, usual)
    return pattern
