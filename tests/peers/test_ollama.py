"""An Ollama of the test's own reads our Modelfile, and must build the prompts that transformers
does.
"""

import json
import os
import socket
import subprocess
import time
import urllib.request

import pytest
import transformers
from support import CHATML, ROOT, SMOLLM, bpe_tokenizer, edit_json, llama, written

import ggmlkit
from ggmlkit.text import templates

ODD = '"""\n\\ é🙂 {{ "{{ .Tools }}" }}\t' + CHATML
USER, REPLY = (
    {"role": "user", "content": "Who is {{ there }}?"},
    {"role": "assistant", "content": "Nay, answer me."},
)
CONVERSATIONS = [
    [USER],
    [USER, REPLY, USER],
    [{"role": "system", "content": "Be brief."}, USER, REPLY, USER],
]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    program, opener = (
        ROOT / ".peers/ollama/bin/ollama",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    settings = {
        "HOME": str(tmp_path_factory.mktemp("ollama")),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
    }
    environment = {"PATH": os.environ["PATH"], **settings}

    def chat(modelfile, messages, **options):
        subprocess.run(
            [program, "create", "test", "-f", modelfile],
            env=environment,
            check=True,
            capture_output=True,
        )
        body = {"model": "test", "messages": messages, "stream": False, "keep_alive": 0, **options}
        with opener.open(
            f"http://{address}/api/chat", json.dumps(body).encode(), timeout=120
        ) as response:
            return json.load(response)

    with subprocess.Popen(
        [program, "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        for _ in range(100):
            if not subprocess.run(
                [program, "list"], env=environment, capture_output=True
            ).returncode:
                break
            time.sleep(0.2)
        yield chat
        server.terminate()


@pytest.mark.parametrize(
    "template", [CHATML, ODD, templates.LLAMA2, templates.LLAMA3], ids=["chatml", "odd", "2", "3"]
)
def test_ollama_renders_the_prompt_of_the_chat_template(template, ask, tmp_path, out):
    path = bpe_tokenizer(tmp_path / "tokenizer")
    edit_json(
        path.with_name("tokenizer_config.json"), chat_template=template, bos_token="<|endoftext|>"
    )
    written(llama(tokenizer=path), out.with_name("a model.gguf"), modelfile=True)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path.parent)
    for messages in CONVERSATIONS:
        rendered = ask(out.with_name("Modelfile"), messages, _debug_render_only=True)[
            "_debug_info"
        ]["rendered_template"]
        assert rendered == tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


def test_a_real_model_replies_in_ollama_as_it_does_here(ask, out):
    path, question = (
        written(SMOLLM, out.with_suffix(".gguf"), outtype="f16", modelfile=True),
        "What is the capital of France?",
    )
    greedy = {"temperature": 0, "repeat_penalty": 1, "num_predict": 8}
    reply = ask(
        out.with_name("Modelfile"), [{"role": "user", "content": question}], options=greedy
    )["message"]["content"]
    assert reply == "".join(
        ggmlkit.Chat(ggmlkit.Model(ggmlkit.load(path)), temperature=0).say(question, max_tokens=8)
    )
