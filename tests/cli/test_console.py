import io
from itertools import count

from rich.console import Console

from trickbag import console


def shown(monkeypatch, **kind):
    """What four steps of ten seconds each write."""
    monkeypatch.setattr(console, "_console", Console(file=(text := io.StringIO()), markup=False, **kind))
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": count(0, 10).__next__}))
    with console.progress("Training") as update:
        for step in range(1, 5):
            update(step / 4, "[loss]")
    return text.getvalue()


def test_a_log_gets_an_occasional_line_and_nothing_else(monkeypatch):
    lines = "Training: 50%, 20 s left  [loss]\nTraining: 100%, 0 s left  [loss]\n"
    assert shown(monkeypatch, force_terminal=False) == lines


def test_a_terminal_gets_a_bar(monkeypatch):
    text = shown(monkeypatch, force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"})
    assert "━" in text
    assert "[loss]" in text


def test_a_name_cannot_reverse_the_line():
    assert console.printable("cat\u202egpj.exe\u2066") == r"cat\u202egpj.exe\u2066"
