"""Chat through a pseudo-terminal, completion, and the help pages."""

import json
import os
import re
import select
import shlex
import shutil
import subprocess
import sys
import time

import pytest
from support import llama, written

from ggmlkit import cli as program

pty = pytest.importorskip("pty")
UP, LEFT, ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\r", "\x03", "\x04"
TEMPLATE = (
    "{{ raise_exception('not that') if messages[-1].content == 'Bad' else messages[-1].content }}"
)
READY = "\x1b[?2004h"  # the prompt asks the terminal to mark what is pasted


class Terminal:
    """The chat has it as its controlling terminal, and prints its JSON to a file."""

    def __init__(self, folder, *flags):
        self._result, self.shown, self._heeded = folder / "result.json", "", 0
        model = written(
            llama(context_length=30000),
            folder / "m.gguf",
            meta={"tokenizer.chat_template": TEMPLATE},
        )
        command = [
            sys.executable,
            "-m",
            "ggmlkit",
            "eval",
            model,
            "--chat",
            "--backend",
            "numpy",
            "-t",
            0,
            *flags,
        ]
        attach = (
            "import os, sys; os.login_tty(0); os.dup2(os.open(sys.argv[1], os.O_WRONLY | "
            "os.O_CREAT), 1);"
        )
        # A background job inherits it ignored.
        attach += "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL);"
        attach += "os.execv(sys.argv[2], sys.argv[2:])"
        self._keys, device = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        arguments = [sys.executable, "-c", attach, self._result, *command]
        self._process = subprocess.Popen(list(map(str, arguments)), stdin=device, env=environment)
        os.close(device)
        self.wait_for(READY)

    def wait_for(self, text):
        while text not in self.shown[self._heeded :]:
            assert select.select([self._keys], [], [], 30)[0], self.shown
            self.shown += os.read(self._keys, 1 << 16).decode(errors="replace")
        self._heeded = self.shown.index(text, self._heeded) + len(text)

    def type(self, keys, until=READY):
        os.write(self._keys, keys.encode())
        self.wait_for(until) if until else None

    def interrupt(self):
        """Python drops a signal that comes in a finaliser, so if a reply goes on, try again."""
        for _ in range(3):
            self.type(CTRL_C, until=None)
            time.sleep(1)
            before = self.printed()
            time.sleep(0.5)
            if self.printed() == before:
                break
        self.wait_for(READY)

    def printed(self):
        return self._result.read_text() if self._result.exists() else ""

    def leave(self, keys):
        self.type(keys, until=None)
        assert self._process.wait(100) == 0
        os.close(self._keys)
        return self.printed()


def said(terminal, leaving):
    return [
        each["content"]
        for each in json.loads(terminal.leave(leaving))["messages"]
        if each["role"] != "assistant"
    ]


def test_editing_history_pasting_and_commands(tmp_path):
    terminal = Terminal(tmp_path, "--max-tokens", 2, "--json", "-y", "Be brief.")
    for keys in ["Forgotten", "/reset", f"Hllo{LEFT * 3}e", f"{UP} again", "/help", "", "//root"]:
        terminal.type(keys + ENTER)
    terminal.type("Dropped" + CTRL_C)
    terminal.type("\x1b[200~One line,\rand another.\x1b[201~" + ENTER)
    terminal.type(f"a\x1b{ENTER}b{ENTER}")
    assert "forget the conversation" in terminal.shown
    assert said(terminal, "/exit" + ENTER) == [
        "Be brief.",
        "Hello",
        "Hello again",
        "/root",
        "One line,\nand another.",
        "a\nb",
    ]


def test_ctrl_c_ends_only_the_reply_and_an_error_only_the_turn(tmp_path):
    terminal = Terminal(tmp_path)
    terminal.type("Bad" + ENTER)
    assert "not that" in terminal.shown
    terminal.type("One" + ENTER, until="\x1b[?2004l")
    while not terminal.printed():
        time.sleep(0.01)
    terminal.interrupt()
    assert "tokens is full" not in terminal.shown
    assert terminal.leave(CTRL_D)


@pytest.mark.parametrize("command", [[], *([name] for name in program.COMMANDS)], ids=str)
def test_a_help_page_ends_with_examples_that_parse(command, cli):
    examples = cli(*command, "--help").out.partition("examples:\n")[2].splitlines()
    assert len(examples) >= 3
    for words in (
        shlex.split(line.partition(" > ")[0]) for line in examples if line.startswith("  ggmlkit")
    ):
        assert program._parser(words[1:2]).parse_args(words[1:]).model == words[2]


@pytest.mark.skipif(not shutil.which("bash"), reason="it needs bash")
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ins", "inspect"),
        ("convert a b --remo", "--remove-meta"),
        ("convert a b --outtype q4_k_", "q4_k_m"),
        ("eval my", "my.gguf"),
        ("eval a --backend n", "numpy"),
    ],
)
def test_bash_completes(line, offered, cli, tmp_path):
    (tmp_path / "my.gguf").touch()
    script = cli("--completion", "bash").out
    function = re.search(r"complete .*-F (\S+) ggmlkit", script)[1]
    words = f"COMP_WORDS=(ggmlkit {line}); COMP_CWORD={len(line.split())}"
    asking = f'{words}; {function}; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(
        ["bash"], input=f"{script}\n{asking}", capture_output=True, text=True, cwd=tmp_path
    )
    assert offered in done.stdout.split(), done.stderr


@pytest.mark.parametrize("shell", program.SHELLS)
def test_every_shell_has_a_script(shell, cli):
    assert "show-prompt" in cli("--completion", shell).out
