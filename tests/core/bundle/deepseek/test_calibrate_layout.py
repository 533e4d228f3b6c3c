"""The expert layout that `kiln calibrate` gives its flow."""

from contextlib import nullcontext
from importlib import import_module

import pytest

from kiln.cli.main import main


@pytest.mark.parametrize(
    ("family", "flags", "is_parallel"),
    [
        ("deepseek_v3", ["-t", "2"], True),
        ("deepseek_v2", ["-t", "2"], True),
        ("deepseek_v3", ["-t", "2", "--no-expert-parallel"], False),
        ("deepseek_v3", ["-t", "2", "--recipe", "sliced.yaml"], False),
        ("deepseek_v3", [], False),
        ("mixtral", ["-t", "2"], False),
        ("mixtral", ["-t", "2", "-u"], True),
    ],
)
def test_the_default_is_intels(tiny_source, tmp_path, monkeypatch, family, flags, is_parallel):
    recipes = []
    monkeypatch.setattr("kiln.api.releasing.session", nullcontext)
    monkeypatch.setattr(import_module("kiln.flows.calibrate"), "calibrate", lambda recipe, *_: recipes.append(recipe))
    monkeypatch.setattr("kiln.cli.summary.show_outcome", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sliced.yaml").write_text("serving:\n  expert_parallel: false\n")
    (tmp_path / "texts.txt").write_text("A line of text.\n")
    assert main(["calibrate", "-m", str(tiny_source(family)), "-d", "texts.txt", "-o", "out", *flags]) == 0
    assert [recipe.serving.expert_parallel for recipe in recipes] == [is_parallel]


def test_both_layouts_at_once_are_refused(capsys):
    assert main(["calibrate", "-m", "any", "-d", "any", "-o", "any", "-u", "--no-expert-parallel"]) == 2
    assert "Keep one" in capsys.readouterr().err
