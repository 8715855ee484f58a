"""The process signals itself at a chosen step, so nothing here depends on timing."""

import contextlib
import os
import signal
import subprocess
import sys
import weakref

import pytest
from oracle import write

import h5fast
from h5fast._base.progress import Progress
from h5fast.cli import main
from h5fast.tools import _repack

STEPS = [(_repack, "survey"), (_repack, "write"), (_repack, "check"), (os, "fsync")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.h5", range(100))
    (tmp_path / "b.h5").write_text("old")


@pytest.fixture(autouse=True)
def handlers():
    """They are the usual ones, however pytest was started."""

    def time_out(*_):
        raise TimeoutError

    usual = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGHUP: signal.SIG_DFL,
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGALRM: time_out,
    }
    before = {n: signal.signal(n, usual[n]) for n in usual}
    yield
    assert {n: signal.signal(n, before[n]) for n in usual} == usual
    assert "interruptible" not in repr(sys.unraisablehook)


def in_a_weakref_callback(number):
    weakref.finalize(set(), signal.raise_signal, number)


def where_all_is_caught(number):
    with contextlib.suppress(BaseException):
        signal.raise_signal(number)


def signal_before(monkeypatch, step, send, number):
    """Gives a list that notes whether the step still came to its end."""
    real, finished = getattr(*step), []

    def signalled(*arguments):
        send(number)
        finished.append(real(*arguments))
        return finished[-1]

    monkeypatch.setattr(*step, signalled)
    return finished


def assert_untouched():
    with open("b.h5") as target:
        assert (target.read(), sorted(os.listdir())) == ("old", ["a.h5", "b.h5"])


def exit_code(*arguments):
    try:
        return main(arguments)
    except SystemExit as exit:
        return exit.code


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step[1])
@pytest.mark.parametrize("send", [signal.raise_signal, in_a_weakref_callback, where_all_is_caught])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_command_wherever_it_strikes(monkeypatch, step, send, number):
    finished = signal_before(monkeypatch, step, send, number)
    assert exit_code("repack", "a.h5", "b.h5", "--force") == 128 + number
    assert not finished or step[1] == "fsync"
    assert_untouched()


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step[1])
@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGALRM, TimeoutError)]
)
def test_a_swallowed_interrupt_ends_the_function(monkeypatch, step, number, error):
    with monkeypatch.context() as patch, pytest.raises(error):
        signal_before(patch, step, in_a_weakref_callback, number)
        h5fast.repack("a.h5", "b.h5", force=True)
    assert_untouched()
    assert h5fast.repack("a.h5", "b.h5", force=True).datasets == 1


@pytest.mark.parametrize("command", ["verify", "explain"])
def test_a_swallowed_ctrl_c_ends_other_commands(monkeypatch, command):
    signal_before(monkeypatch, (h5fast.cli._commands, "asdict"), in_a_weakref_callback, 2)
    assert exit_code(command, "a.h5") == 130


def test_a_bar_raises_a_swallowed_interrupt_and_leaves_other_errors_alone(monkeypatch):
    reported = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "unraisablehook", lambda lost: reported.append(lost.exc_type))
        with pytest.raises(KeyboardInterrupt), Progress("", shown=False) as bar:
            weakref.finalize(set(), int, "no number")
            bar.show(0.1)
            in_a_weakref_callback(signal.SIGINT)
            reported.append("swallowed")
            bar.show(0.1)
            reported.append("went on")
    assert reported == [ValueError, "swallowed"]


def test_a_repack_under_nohup_goes_on(monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_before(monkeypatch, STEPS[1], signal.raise_signal, signal.SIGHUP)
    assert exit_code("repack", "a.h5", "b.h5", "--force") == 0
    assert signal.signal(signal.SIGHUP, signal.SIG_DFL) == signal.SIG_IGN


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_repack_leaves_no_target(tmp_path, number):
    before = (tmp_path / "a.h5").read_bytes()
    script = (
        "import os, sys, h5fast.cli; "
        f"h5fast._core.encode = lambda *_: os.kill(os.getpid(), {number:d}); "
        "sys.exit(h5fast.cli.main())"
    )
    code = subprocess.call([sys.executable, "-c", script, "repack", "a.h5", "c.h5"])
    assert not os.path.exists("c.h5") and (tmp_path / "a.h5").read_bytes() == before
    if number == signal.SIGKILL:
        assert code == -number and len(list(tmp_path.glob(".c.h5.*.partial"))) == 1
    else:
        assert code == 128 + number
        assert_untouched()
