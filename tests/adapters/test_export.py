"""llama.cpp's adapter, as the gguf package reads it. In tests/peers, llama.cpp runs it."""

import gguf
import numpy as np
import pytest
from support import FAMILIES, llama, logits_of, lora_pairs, peft_folder, written

import ggmlkit

V, PREFIX = "model.layers.0.self_attn.v_proj", "base_model.model."
PAIRS = lora_pairs({V: (32, 64), "model.layers.1.self_attn.k_proj": (32, 64)})
EMBEDDING = {
    f"{PREFIX}model.embed_tokens.lora_embedding_A": np.random.default_rng(0).normal(
        0, 0.1, (4, 512)
    ),
    f"{PREFIX}model.embed_tokens.lora_embedding_B": np.random.default_rng(1).normal(
        0, 0.1, (64, 4)
    ),
}


def test_every_scale_is_folded_in(tmp_path, out):
    folder = peft_folder(tmp_path / "adapter", PAIRS, use_rslora=True, alpha_pattern={"v_proj": 3})
    reader = gguf.GGUFReader(written(folder, out, "gguf", base=llama()))
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    product = tensors["blk.0.attn_v.weight.lora_b"] @ tensors["blk.0.attn_v.weight.lora_a"]
    wanted = 3 / 4**0.5 * PAIRS[f"{PREFIX}{V}.lora_B.weight"] @ PAIRS[f"{PREFIX}{V}.lora_A.weight"]
    np.testing.assert_allclose(
        reader.fields["adapter.lora.alpha"].contents() / 4 * product, wanted, atol=1e-7
    )
    assert reader.fields["general.type"].contents() == "adapter"


@pytest.mark.parametrize(("outtype", "error"), [("f32", 1e-5), ("f16", 0.01), ("q8_0", 0.1)])
def test_it_reads_back_in_each_type_and_an_untrained_copy_of_the_embedding_is_no_obstacle(
    outtype, error, tmp_path, out
):
    base = llama()
    unchanged = {f"{PREFIX}model.embed_tokens.base_layer.weight": base.tensors["token_embd.weight"]}
    folder = peft_folder(tmp_path / "adapter", PAIRS | EMBEDDING | unchanged)
    result = ggmlkit.convert(folder, out, to="gguf", base=base, outtype=outtype, check=True)
    assert 0 <= result.check.max_logit_difference < error
    assert ggmlkit.load(out).tensors["blk.0.attn_v.weight.lora_a"].type == outtype
    assert (
        np.abs(logits_of(written(base, out.with_name("m.gguf"), lora=out)) - logits_of(base)).max()
        > 0.1
    )


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (PAIRS | {f"{PREFIX}model.norm.weight": np.ones(64)}, {}, "model.norm.weight"),
        (
            lora_pairs({V: (32, 64)}) | {f"{PREFIX}{V}.lora_magnitude_vector": np.ones(32)},
            {"use_dora": True},
            "DoRA",
        ),
        (EMBEDDING, {}, "tied"),
        (lora_pairs({"lm_head": (512, 64)}), {}, "tied"),
    ],
)
def test_what_it_cannot_hold_is_refused_with_merging_as_the_remedy(
    tensors, config, cause, tmp_path, out
):
    with pytest.raises(ggmlkit.UnsupportedError, match=f"{cause}.*--lora"):
        ggmlkit.convert(
            peft_folder(tmp_path / "adapter", tensors, **config),
            out,
            to="gguf",
            base=llama(tied=True),
        )


def test_it_is_no_model_and_fits_no_other_architecture(tmp_path, out, cli):
    path = written(peft_folder(tmp_path / "adapter", PAIRS), out, "gguf", base=llama())
    assert "LoRA adapter" in cli("inspect", path).prose
    assert "--lora" in cli("eval", path, status=1).err
    assert "is for llama" in cli("eval", FAMILIES / "qwen3", "--lora", path, status=1).err
    assert (
        "--base"
        in cli(
            "convert",
            path,
            out.with_name("hf"),
            "--to",
            "hf",
            "--base",
            FAMILIES / "qwen3",
            status=2,
        ).err
    )
