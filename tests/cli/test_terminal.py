import onnx
import pytest

from sparsec.cli import terminal
from tests.graphs import Graph


def save_stack(names):
    g = Graph()
    x = g.input("x", [32, 16])
    for name in names:
        x = g.linear(x, 16, 16, 0, name=name)
    onnx.save(g.model(x), "stack.onnx")


def test_repeated_layers_fold_and_long_names_keep_their_ends(cli):
    save_stack(f"/{'a_long_path/' * 9}block.{number}/{part}/MatMul" for number in range(7) for part in ("up", "down"))
    folded = cli("analyze stack.onnx")
    assert "block.*/up 7 16x16" in folded.prose
    assert max(map(len, folded.out.splitlines())) <= 80
    assert "block.6/down 16x16" in cli("analyze stack.onnx --all").prose


def test_a_name_is_neither_markup_nor_an_escape(cli):
    save_stack(["[red]x[/blue]", "\x1b[2Jy\nz"])
    out = cli("analyze stack.onnx").out
    assert "[red]x[/blue]" in out
    assert r"\x1b[2Jy\nz" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("no_color", [False, True])
def test_a_terminal_gets_styles_unless_no_color_is_set(monkeypatch, capsys, no_color):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    if not no_color:
        monkeypatch.delenv("NO_COLOR")
    terminal.table(["layer"], [["up"]])
    assert ("\x1b[" in capsys.readouterr().out) != no_color
