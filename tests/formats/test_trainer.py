import pytest
from support import bpe_tokenizer, edit_json, llama, lora_pairs, peft_folder, save, written

import ggmlkit


@pytest.fixture
def run(tmp_path):
    """Its tokenizer lies above the checkpoints, and has fewer tokens than they have rows."""
    for step in (90, 100):
        written(
            llama(tokenizer=None, vocab_size=520, context_length=step),
            tmp_path / "run" / f"checkpoint-{step}",
            "hf",
        )
    save(tmp_path / "run" / "training_args.bin", {"seed": 1})
    return bpe_tokenizer(tmp_path / "run").parent


def test_the_latest_checkpoint_opens_with_the_tokenizer_above_it(run):
    checkpoint = ggmlkit.load(run)
    assert (checkpoint.config["context_length"], len(checkpoint.vocabulary)) == (100, 520)
    assert "checkpoint-100" in " ".join(checkpoint.notes)


def test_an_unfinished_save_and_a_better_one_are_named(run):
    (run / "checkpoint-110").mkdir()
    edit_json(
        run / "checkpoint-100" / "trainer_state.json",
        best_model_checkpoint="C:\\runs\\checkpoint-90",
    )
    notes = " ".join(ggmlkit.load(run).notes)
    assert all(
        words in notes
        for words in ("opened checkpoint-100", "checkpoint-110 has no", "checkpoint-90 best")
    )


def test_the_final_model_comes_before_any_checkpoint(run):
    written(llama(tokenizer=None, context_length=7), run, "hf", force=True)
    assert ggmlkit.load(run).config["context_length"] == 7


def test_checkpoints_of_an_adapter(tmp_path, out):
    for step, rank in ((5, 2), (10, 4)):
        pairs = lora_pairs({"model.layers.0.self_attn.v_proj": (32, 64)}, rank)
        save(
            peft_folder(tmp_path / "run" / f"checkpoint-{step}", pairs, r=rank) / "optimizer.pt",
            {"step": step},
        )
    bpe_tokenizer(tmp_path / "run")
    adapted = ggmlkit.load(written(llama(), out, "gguf"), lora=tmp_path / "run")
    assert adapted.vocabulary.kind == "bpe"
    assert all(words in " ".join(adapted.notes) for words in ("opened checkpoint-10", "rank 4"))
