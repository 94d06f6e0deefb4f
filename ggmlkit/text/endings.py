"""The tokens that end generated text.

Many files fail to list them, so like llama.cpp we also know them by spelling.
"""

from ..checkpoint import TokenType, Vocabulary

_ENDS = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> "
    "<|endoftext|> </s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> "
    "<eos> <turn|> <|tool_response> <｜end▁of▁sentence｜> [e~[ <|ifm|im_end|>"
)
_OF_CODE_MODELS = (
    "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> "
    "<reponame> <|file_sep|>"
)
# Beside these others, the first is no end: there it only closes a channel, or is HTML.
_EXCEPTIONS = [
    ("<|end|>", ("<|return|>", "<|call|>")), ("<|end|>", ("<|calls|>", "<|flush|>")),
    ("</s>", ("<|tool_response>",)),
]  # fmt: skip


def spelled_as_ends(vocabulary: Vocabulary) -> set[int]:
    """Outside GGUF, an ordinary token is never one."""
    ids = vocabulary.ids
    excepted = {token for token, others in _EXCEPTIONS if all(other in ids for other in others)}
    found = {
        ids[token]
        for token in f"{_ENDS} {_OF_CODE_MODELS}".split()
        if token in ids and token not in excepted
    }
    return {
        index
        for index in found
        if vocabulary.as_llama_cpp or vocabulary.types[index] != TokenType.NORMAL
    }


def ending_ids(vocabulary: Vocabulary) -> frozenset[int]:
    return vocabulary.stop_ids | spelled_as_ends(vocabulary)


def special_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """The tokens that text does not give unless it is told to."""
    endings = {vocabulary.tokens[index]: index for index in ending_ids(vocabulary)}
    return vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN) | endings
