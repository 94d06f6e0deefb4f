"""Forks, signals, late threads, rivals and a damaged kernel cache, each in its own process."""

import os
import subprocess
import sys
import textwrap
import threading

import pytest
from support import DEMO, contents, llama, not_on_windows

import ggmlkit
from ggmlkit.formats.writing import publish

KERNEL = """
    import numpy as np
    from ggmlkit.jit.kernels import low_rank
    from ggmlkit.quant import F32

    def work(storage=F32):
        ones = np.ones((1, 16), "f4")
        return low_rank.plus_product(storage.encode(ones), storage, ones[:, :1], ones).sum()
"""


def python(*parts, status=0, **environment):
    code = "\n".join(["import os, sys, threading, ggmlkit", *map(textwrap.dedent, parts)])
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | environment,
    )
    assert done.returncode == status, done.stderr
    return done.stdout.strip()


def test_a_damaged_kernel_cache_heals(tmp_path):
    def overwritten(data):
        start = max(0, data.find(b"\x7fELF")) + 64
        return data[:start] + b"\xff" * 64 + data[start + 64 :]

    for damage in [bytes, overwritten, lambda data: data[:99], lambda data: b""]:
        for path in tmp_path.glob("*/*"):
            path.write_bytes(damage(path.read_bytes()))
        assert python(KERNEL, "print(work())", GGMLKIT_CACHE_DIR=str(tmp_path)) == "32.0"
    healed = contents(tmp_path)
    python(
        KERNEL,
        "ggmlkit.jit.compiler.routines._compiled = None; work()",
        GGMLKIT_CACHE_DIR=str(tmp_path),
    )
    assert healed and contents(tmp_path) == healed


@not_on_windows(reason="it has no fork")
def test_a_fork_during_a_compile(tmp_path):
    forking = """
        import signal
        from ggmlkit.jit.compiler.routines import _linking as lock
        threading.Thread(target=work).start()
        while lock.acquire(blocking=False):
            lock.release()
            threading.Event().wait(0.001)
        if not os.fork():
            signal.alarm(60)
            os._exit(int(work(ggmlkit.quant.F16)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(KERNEL, forking, GGMLKIT_CACHE_DIR=str(tmp_path)) == "32"


def test_a_thread_that_outlives_the_main_one(out):
    late = f"""
        def work():
            threading.main_thread().join()
            path = ggmlkit.convert({str(DEMO)!r}, {str(out)!r}, to="gguf", threads=2).files[0]
            print(ggmlkit.Model(ggmlkit.load(path), "jit", threads=2).logits([1, 2]).shape)
        threading.Thread(target=work).start()
    """
    assert python(late) == "(2, 1024)"


@not_on_windows(reason="it has no SIGHUP")
@pytest.mark.parametrize(("handler", "status"), [("SIG_DFL", 129), ("SIG_IGN", 0)])
def test_a_closed_terminal_leaves_nothing_and_nohup_is_heeded(handler, status, out):
    hanging_up = f"""
        import signal
        from ggmlkit.cli import main
        from ggmlkit.formats.writing.output import Stream
        signal.signal(signal.SIGHUP, signal.{handler})
        write = Stream.write
        Stream.write = lambda *arguments: signal.raise_signal(signal.SIGHUP) or write(*arguments)
        sys.exit(main(["convert", {str(DEMO)!r}, {str(out)!r}, "--to", "gguf"]))
    """
    python(hanging_up, status=status)
    assert list(out.parent.iterdir()) == ([] if status else [out])


def test_a_rival_that_finishes_first_leaves_none_of_its_shards(out):
    path, rival = out.with_suffix(".gguf"), []

    def progress(*_):
        rival[:] = rival or [ggmlkit.convert(llama(), path, parts=2)]

    ours = ggmlkit.convert(llama(), path, parts=3, force=True, progress=progress)
    assert set(out.parent.iterdir()) == set(ours.files)


def test_renaming_waits_for_a_rivals(out, monkeypatch):
    lock = out.with_name(publish.LOCK)
    with publish._alone_in(out.parent):
        waiting = threading.Thread(
            target=ggmlkit.convert, args=[llama(), out], kwargs={"to": "gguf"}
        )
        waiting.start()
        waiting.join(1)
        assert not out.exists()
    waiting.join()
    assert out.exists() and not lock.exists()
    monkeypatch.setattr(publish, "LOCK_SECONDS", 0.1)
    with publish._alone_in(out.parent), pytest.raises(ggmlkit.Error, match="another conversion"):
        ggmlkit.convert(llama(), out, to="gguf", force=True)
