import numpy as np
import pytest
import torch
from support import FIXTURES, META, NANOCHAT, WISP, llama, written, zeros

import ggmlkit
from ggmlkit.quant import PLAIN


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[name], tensor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mmap", [False, True])
def test_metas_shards_are_remade_as_torch_saved_them(mmap, out):
    written(written(META, out.with_suffix(".gguf")), out, "torch", outtype="f16", parts=2)
    for name in ("consolidated.00.pth", "consolidated.01.pth"):
        original = {
            key: value for key, value in torch.load(META / name).items() if "rope" not in key
        }
        assert_same(torch.load(out / name, weights_only=True, mmap=mmap), original)


@pytest.mark.parametrize("name", ["dtypes.pt", "views.pt", "new-dtypes.pt"])
def test_every_dtype_and_view_is_written_so_that_torch_loads_it(name, out):
    path = FIXTURES / "torch" / name
    assert_same(
        torch.load(written(path, out.with_suffix(".pt")), weights_only=True), torch.load(path)
    )


def test_nanochats_folder_is_remade(out):
    name = "model_000331.pt"
    assert_same(
        torch.load(written(NANOCHAT, out, "torch") / name, weights_only=True),
        torch.load(NANOCHAT / name),
    )


def test_a_training_checkpoint_keeps_its_weights_tied(out):
    saved = torch.load(written(WISP, out.with_suffix(".pt")), weights_only=True)
    assert (
        saved["model"]["output.weight"].data_ptr()
        == saved["model"]["tok_embeddings.weight"].data_ptr()
    )
    assert saved["model_args"]["hidden_dim"] == 172


def test_archives_over_4_gb_pass_in_both_directions(out):
    rows = 8_500_000
    big = {"token_embd.weight": zeros((rows, 64), PLAIN["f64"])}
    source = llama(tokenizer=None, tied=True).replace(tensors=big, config={"vocab_size": rows})
    ours, theirs = written(source, out, "torch") / "consolidated.00.pth", out.with_name("theirs.pt")
    assert ours.stat().st_size > 2**32
    loaded = torch.load(ours, weights_only=True, mmap=True)
    wanted = source.tensors["blk.1.ffn_up.weight"].numpy()
    np.testing.assert_array_equal(loaded["layers.1.feed_forward.w3.weight"], wanted)
    torch.save(loaded, theirs)
    np.testing.assert_array_equal(
        ggmlkit.load(theirs).tensors["layers.1.feed_forward.w3.weight"].numpy(), wanted
    )
    ours.unlink()
    theirs.unlink()
