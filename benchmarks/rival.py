"""AutoRound's GGUF of a model. As a script: MODEL TEXTFILE TYPE FOLDER."""

import sys
from pathlib import Path

WINDOW = 512


def main(model: str, text: str, outtype: str, folder: str) -> None:
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Saved anew, since its converter stops at the masks in GPT-2's published file.
    source = str(Path(folder, "source"))
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.save_pretrained(source)
    ids = tokenizer(Path(text).read_text("utf-8"), return_tensors="pt").input_ids
    windows = [each for each in ids.split(WINDOW, dim=1) if each.numel() == WINDOW]
    # It recommends no steps of tuning for GGUF, except at 3 bits.
    rounding = AutoRound(
        source,
        scheme=f"gguf:{outtype}",
        iters=0,
        dataset=windows,
        nsamples=len(windows),
        seqlen=WINDOW,
        batch_size=1,
        model_dtype="float32",
    )
    rounding.quantize_and_save(folder, format=f"gguf:{outtype}")


if __name__ == "__main__":
    main(*sys.argv[1:])
