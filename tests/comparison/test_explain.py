"""Each mistake is the only finding, at its stage and place, and its command mends it."""

import json
from dataclasses import replace

import numpy as np
import oslex
import pytest
from support import (
    CHATML,
    FAMILIES,
    HF,
    SAMPLES,
    bpe_tokenizer,
    by_another,
    edit_json,
    formats_of,
    like,
    llama,
    lora_pairs,
    peft_folder,
    written,
)

import ggmlkit
from ggmlkit.text import splits, templates

TEMPLATE = "tokenizer.chat_template"
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML
WITH_THINKING = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
WIDE = {"embedding_length": 256, "feed_forward_length": 256, "layer_count": 3}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reference(tmp_path):
    model = llama(tokenizer=bpe_tokenizer(tmp_path / "tokenizer", splits.QWEN2), **WIDE)
    return written(model, tmp_path / "my reference", "hf", outtype="bf16")


@pytest.fixture
def sound(reference, out):
    return written(reference, out.with_suffix(".gguf"), outtype="f32")


@pytest.fixture
def only_finding(cli):
    def check(model, reference, stage, *words):
        found = cli("eval", model, "--against", reference, "--explain", "--json", status=1).json
        assert [finding["stage"] for finding in found["findings"]] == [stage], found["findings"]
        (finding,) = found["findings"]
        assert all(word in finding["where"] + finding["cause"] for word in words), finding
        program, *command = oslex.split(finding["mend"])
        assert program == "ggmlkit"
        cli(*command)
        assert ggmlkit.explain(command[2], reference).findings == ()
        before, after = (ggmlkit.load(path).tensors for path in (model, command[2]))
        assert all(after[name].type == before[name].type for name in before.keys() & after.keys())
        return finding

    return check


@pytest.mark.parametrize(
    "sample", [each for each in SAMPLES if "gguf" in formats_of(each) and each != "llama4-chunked"]
)
def test_no_family_gives_a_false_alarm(sample, out):
    path = written(FAMILIES / sample, out, "gguf", outtype="q4_0", lossy=True, check=False)
    assert ggmlkit.explain(path, FAMILIES / sample).findings == ()


@pytest.mark.parametrize("outtype", ["f16", "q8_0", "q6_k", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k"])
def test_no_type_gives_a_false_alarm(outtype, reference, out, cli):
    path = written(reference, out, "gguf", outtype=outtype)
    (line,) = cli("eval", path, "--against", reference, "--explain").out.splitlines()
    assert "behaves as the reference does, with a KL of" in line


def test_calibration_is_told_from_a_change(out):
    path = written(HF, out, "gguf", outtype="q4_0", calibrate="auto", calibration_tokens=1024)
    found = ggmlkit.explain(path, HF)
    assert found.same
    assert any("calibration" in note for note in found.notes)
    source = ggmlkit.load(HF)
    name = "blk.1.attn_output.weight"
    corrected = with_rows(7, lambda x: x[::-1])(source.tensors[name].numpy())
    assert ggmlkit.explain(path, source.replace(tensors={name: corrected})).same


def test_matrices_that_are_fused_in_only_one_of_them_are_compared(out):
    source = FAMILIES / "qwen3.5"
    fused = written(ggmlkit.load(source, config={"fused_inputs": True}), out, "gguf", outtype="f32")
    assert ggmlkit.explain(fused, source).same
    assert ggmlkit.diff(fused, source)["same"]


def test_a_template_is_judged_by_what_it_gives(sound, reference):
    respelt = "{# a comment #}" + CHATML.replace("m.role", "m['role']")
    assert ggmlkit.explain(by_another(sound, **{TEMPLATE: respelt}), reference).same


KEYS = {
    "no template": ("template", "no chat template", {TEMPLATE: None}),
    "foreign template": ("template", "<|start_header_id|>", {TEMPLATE: templates.LLAMA3}),
    "no generation prompt": ("template", "has nothing", {TEMPLATE: CHATML.partition("{% if")[0]}),
    "trimming": ("template", "spaces", {TEMPLATE: CHATML.replace(".content", ".content|trim")}),
    "broken": ("template", "fails", {TEMPLATE: "{{ raise_exception('no') }}"}),
    "pre-tokenizer": ("tokens", "tokenizer.ggml.pre", {"tokenizer.ggml.pre": "gpt-2"}),
    "an added BOS": (
        "tokens",
        "doubled BOS",
        {"tokenizer.ggml.add_bos_token": np.True_, "tokenizer.ggml.bos_token_id": np.uint32(1)},
    ),
    "an added EOS": ("tokens", "add_eos_token", {"tokenizer.ggml.add_eos_token": np.True_}),
    "the base's EOS": ("stops", "<|im_end|>", {"tokenizer.ggml.eos_token_id": np.uint32(0)}),
    "a stop too many": ("stops", "it stops at", {"tokenizer.ggml.eot_token_id": np.uint32(99)}),
    "temperature": ("sampling", "temperature is 2", {"general.sampling.temp": np.float32(2)}),
    "rope base": ("config", "KL of", {"llama.rope.freq_base": np.float32(100)}),
    "rope scaling": (
        "config",
        "rope_factor",
        {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": np.float32(4)},
    ),
    "epsilon": ("config", "epsilon", {"llama.attention.layer_norm_rms_epsilon": np.float32(0.01)}),
    "context": ("config", "longer texts", {"llama.context_length": np.uint32(200)}),
}


@pytest.mark.parametrize("mistake", KEYS)
def test_a_wrong_key(mistake, sound, reference, only_finding):
    stage, words, keys = KEYS[mistake]
    only_finding(by_another(sound, **keys), reference, stage, words)


@pytest.mark.parametrize(
    ("template", "words"), [(WITH_TOOLS, "tools"), (WITH_THINKING, "thinking")]
)
def test_a_template_that_lacks_a_branch(template, words, sound, reference, only_finding):
    (reference / "chat_template.jinja").write_text(template)
    only_finding(sound, reference, "template", words)


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("token_type", lambda types: np.array([3, 1, *types[2:]], np.int32), "<|im_start|>"),
        ("token_type", lambda types: np.array([3, 4, *types[2:]], np.int32), "replies show"),
        ("merges", lambda merges: list(merges)[:-40], "merges"),
        ("tokens", lambda tokens: [*list(tokens)[:-1], "<new>"], "mean other tokens"),
    ],
)
def test_a_wrong_list(key, change, words, sound, reference, only_finding):
    key = f"tokenizer.ggml.{key}"
    changed = by_another(sound, **{key: change(ggmlkit.load(sound).metadata[key])})
    only_finding(changed, reference, "tokens", words)


def test_a_template_that_doubles_bos(out, only_finding):
    model = llama()
    vocabulary = replace(model.vocabulary, chat_template="{{ messages[-1].content }}")
    reference = written(model.replace(vocabulary=vocabulary), out.with_name("reference"), "hf")
    meta = {TEMPLATE: "{{ bos_token }}" + vocabulary.chat_template}
    only_finding(written(reference, out, "gguf", meta=meta), reference, "template", "doubled BOS")


def each(ending, change):
    return lambda values: {name: change(x) for name, x in values.items() if name.endswith(ending)}


def with_rows(rows, value):
    def change(values):
        values[rows] = value(values[rows])
        return values

    return change


def other_layer(values):
    names = [name for name in values if name.startswith(("blk.0.", "blk.1."))]
    return {name: values[f"blk.{1 - int(name[4])}{name[5:]}"] for name in names}


def plus_low_rank(share):
    def change(values):
        random = np.random.default_rng(3)
        update = random.normal(size=(len(values), 4)) @ random.normal(size=(4, values.shape[1]))
        return values + update * share * values.std() / update.std()

    return change


GATE, UP = "blk.2.ffn_gate.weight", "blk.2.ffn_up.weight"
CHANGES = {
    "rows in another order": each(
        "attn_q.weight", lambda x: x.reshape(4, 32, 2, -1).swapaxes(1, 2).reshape(x.shape)
    ),
    "columns in another order": each("attn_output.weight", lambda x: np.roll(x, 64, axis=1)),
    "transposed": each("attn_output.weight", np.transpose),
    "shifted by -1": each("norm.weight", lambda x: x - 1),
    "scaled by 16": each("token_embd.weight", lambda x: 16 * x),
    "scaled by 1.1": each("attn_k.weight", lambda x: 1.1 * x),
    "swapped": lambda values: {GATE: values[UP], UP: values[GATE]},
    "other layers": other_layer,
    "low-rank": each("attn_v.weight", plus_low_rank(0.5)),
    "adapter is left out": each(("attn_q.weight", "attn_v.weight"), plus_low_rank(0.01)),
    "stale rows": each("token_embd.weight", with_rows([1, 2], lambda x: x[:, ::-1] / 2)),
    "zeros in rows 8 to 23": each(UP, with_rows(slice(8, 24), np.zeros_like)),
    "other values in rows 8 to 23": each(UP, with_rows(slice(8, 24), lambda x: np.sin(99 * x) / 8)),
    "other values than": each("ffn_down.weight", lambda x: np.sin(99 * x) / 8),
}


@pytest.mark.parametrize("outtype", ["f16", "q4_k_m"])
@pytest.mark.parametrize("words", CHANGES)
def test_changed_weights(words, outtype, reference, out, only_finding):
    source = ggmlkit.load(reference)
    values = {name: tensor.numpy() for name, tensor in source.tensors.items()}
    path = written(source.replace(tensors=CHANGES[words](values)), out, "gguf", outtype=outtype)
    only_finding(path.rename(path.with_suffix(".gguf")), reference, "weights", words)


def test_nan_is_found_although_the_model_cannot_run(reference, out, only_finding):
    source = ggmlkit.load(reference)
    values = with_rows(5, lambda x: x * np.nan)(source.tensors[UP].numpy())
    path = written(source.replace(tensors={UP: values}), out, "gguf", outtype="f32", lossy=True)
    only_finding(path, reference, "weights", "NaN", "row 5")


def test_one_expert_in_anothers_place(out, only_finding):
    source = ggmlkit.load(FAMILIES / "qwen3-moe")
    name = "blk.0.ffn_down_exps.weight"
    path = written(source.replace(tensors={name: source.tensors[name].numpy()[::-1]}), out, "gguf")
    only_finding(path, FAMILIES / "qwen3-moe", "weights", name, "another order")


@pytest.fixture
def adapter(reference, tmp_path):
    """Its change is a tenth of q4_k's rounding."""
    shapes = {
        f"model.layers.{n}.{name}": (256, 256)
        for n in range(3)
        for name in ("self_attn.q_proj", "mlp.up_proj")
    }
    options = {"lora_alpha": 0.1, "base_model_name_or_path": str(reference)}
    return peft_folder(tmp_path / "adapter", lora_pairs(shapes), **options)


@pytest.mark.parametrize(
    ("scale", "words"), [(0, "left out"), (2, "merged twice"), (4, "times its scale")]
)
def test_the_share_of_a_known_adapter(scale, words, adapter, reference, out, only_finding):
    path = written(reference, out, "gguf", outtype="q4_k_m", lora_scaled=(adapter, scale))
    only_finding(path, adapter, "weights", "attn_q", "ffn_up", words)


def test_an_adapter_whose_base_has_moved(adapter, reference, out, cli):
    path = written(reference, out, "gguf", lora=adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/base/model")
    words = ("eval", path, "--against", adapter, "--explain")
    assert "/gone/base/model, is not here. Give that with --base" in cli(*words, status=1).err
    cli(*words, "--base", reference)


def test_another_model_is_one_finding_and_is_converted_again(
    reference, tmp_path, out, only_finding
):
    smaller = llama(tokenizer=tmp_path / "tokenizer/tokenizer.json", **WIDE | {"layer_count": 2})
    path = written(smaller, out, "gguf", outtype="q8_0")
    only_finding(path, reference, "config", "layer_count is 2")


def test_several_mistakes_have_one_command(sound, reference, cli):
    keys = {**KEYS["no template"][2], **KEYS["the base's EOS"][2], **KEYS["rope base"][2]}
    found = ggmlkit.explain(by_another(sound, **keys), reference)
    assert [finding.stage for finding in found.findings] == ["template", "stops", "config"]
    cli(*oslex.split(found.mend)[1:])
    assert ggmlkit.explain("other-mended.gguf", reference).same


def test_a_gap_that_no_tensor_explains_is_traced_to_its_node(tmp_path, out):
    """Two huge columns cancel, and their blocks have no precision left for the others."""
    source = like("qwen2", embedding_length=64, head_size=32, feed_forward_length=64)
    values = {name: tensor.numpy() for name, tensor in source.tensors.items()}
    for role in ("gate", "up"):
        values[f"blk.1.ffn_{role}.weight"][32] = values[f"blk.1.ffn_{role}.weight"][0]
    down = 30 * values["blk.1.ffn_down.weight"]
    down[:, 0], down[:, 32] = 3000, -3000
    changes = values | {"blk.1.ffn_down.weight": down, "output_norm.weight": np.full(64, 3.0)}
    reference = written(source.replace(tensors=changes), tmp_path / "reference", "hf")
    found = ggmlkit.explain(written(reference, out, "gguf", outtype="q8_0"), reference)
    (finding,) = found.findings
    assert finding.where.endswith("-1")
    assert "costs most in blk.1.ffn_down.weight" in finding.cause
    assert found.layer_errors[1] > 10 * found.layer_errors[0]


TURNS = [{"role": "user", "content": "Who goes there?"}, {"role": "assistant", "content": "Nay."}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"messages": [turn | {"role": f" {turn['role'].title()}"} for turn in TURNS]},
        TURNS,
        {
            "conversations": [
                {"from": "human", "value": "Who goes there?"},
                {"from": "gpt", "value": "Nay."},
            ]
        },
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"instruction": "Who goes there?", "input": "", "output": "Nay."},
        {
            "messages": [
                TURNS[0] | {"content": [{"type": "text", "text": "Who goes there?"}]},
                TURNS[1],
            ]
        },
    ],
)
def test_replies_are_scored_in_each_form_of_a_training_set(record, sound, reference, tmp_path):
    (tmp_path / "train.jsonl").write_text(f"\ufeff{json.dumps(record)}\r\n\r\n", "utf-8")
    loss = ggmlkit.explain(sound, reference, messages="train.jsonl").reply_loss
    model = ggmlkit.Model(ggmlkit.load(reference), "numpy")
    _, prompt = ggmlkit.Chat(model).prompt(TURNS[0]["content"])
    wanted = -model.score(prompt, ["Nay."])[0] / len(model.tokenizer.encode("Nay."))
    assert (loss.model, loss.reference, loss.replies) == pytest.approx(
        (wanted, wanted, 1), rel=1e-4
    )


def test_a_users_own_conversation_can_show_a_difference(sound, reference, tmp_path):
    model = by_another(
        sound, **{TEMPLATE: CHATML.replace(".content", ".content|replace('Who', 'W')")}
    )
    (tmp_path / "train.jsonl").write_text(json.dumps({"messages": TURNS}))
    assert ggmlkit.explain(model, reference).same
    (finding,) = ggmlkit.explain(model, reference, messages="train.jsonl").findings
    assert "line 1 of train.jsonl" in finding.cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('{"text": "a"}', "line 1 .* no conversation"),
        ("\n{", "line 2 .* not valid JSON"),
    ],
)
def test_a_bad_training_set_is_refused_by_line(text, cause, sound, tmp_path):
    (tmp_path / "train.jsonl").write_text(text)
    with pytest.raises(ggmlkit.Error, match=cause):
        ggmlkit.explain(sound, sound, messages="train.jsonl")


def test_the_plot(sound, reference, cli, tmp_path):
    cli("eval", sound, "--against", reference, "--explain", "--plot", "errors.svg")
    assert "Error after each layer" in (tmp_path / "errors.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--explain"], "Add --against"),
        (["--runtime", "localhost:1"], "goes with --explain"),
        (["--explain", "--chat"], "different tasks"),
        (["--explain", "--against", HF, "--runtime", "ftp://x"], "no server's address"),
        (["--explain", "--against", HF, "--base", HF], "is no adapter"),
    ],
)
def test_wrong_usage(flags, cause, cli):
    assert cause in cli("eval", HF, *flags, status=2).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--take", "template"], "go together"),
        (["--from", HF, "--take", "templat"], "no templat to"),
    ],
)
def test_wrong_takes(flags, cause, cli):
    assert cause in cli("convert", HF, "out.gguf", *flags, status=2).err


@pytest.mark.parametrize("sample", ["mixtral", "gemma3"])
def test_a_missing_key_for_which_llama_cpp_assumes_another_value(sample, out, only_finding):
    reference = written(like(sample, rope_base=1e6), out, "gguf")
    key = f"{ggmlkit.load(out).metadata['general.architecture']}.rope.freq_base"
    only_finding(by_another(reference, **{key: None}), reference, "config", key, "llama.cpp takes")
