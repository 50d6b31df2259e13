import io
import sys
import types

import pytest

from jaxsbi.training.progress import describe_stage, open_progress_bar


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("", "MAF"),
        ("member0", "member 1 (MAF)"),
        ("teacher-success-member1", "surrogate likelihood, failure model, member 2 (MAF)"),
        ("autoencoder", "autoencoder (MAF)"),
    ],
)
def test_the_title_names_the_stage_and_the_label(stage, expected):
    assert describe_stage(stage, "MAF") == expected


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("output", ["terminal", "notebook", "file"])
def test_only_a_terminal_or_a_notebook_shows_the_bar(output, is_enabled, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: output == "terminal"
    monkeypatch.setattr(sys, "stderr", stream)
    if output == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel.zmqshell", types.ModuleType("zmqshell"))
    with open_progress_bar("student", "MAF", 10, is_enabled):
        text = stream.getvalue()
    if is_enabled and output != "file":
        assert "distillation (MAF)" in text
        assert "compiling" in text
    else:
        assert not stream.getvalue()
