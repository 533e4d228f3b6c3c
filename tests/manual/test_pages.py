"""What the manual names must exist: links, files, commands, flags, keys, variables and Python names."""

import argparse
import importlib
import re
import shlex

import pytest

import kiln.api
from kiln.api import load_recipe
from kiln.cli.main import build_parser
from kiln.core.presets import PRESETS
from kiln.core.recipe import DEMO
from support.manual import PAGES, ROOT, anchors, blocks, prose
from support.models_page import models_page
from support.recipe_page import PAGE as RECIPE_PAGE
from support.recipe_page import recipe_page

SOURCE_FOLDERS = ("cli", "api", "flows", "tasks", "serving", "core", "kernels")
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(SOURCE_FOLDERS)}|tests|benchmarks|infra|\.ci)/[\w./*-]*")
NOT_SOURCE = {"tasks/*", "infra/.env"}  # a family of metrics, and a file that the user makes
PARSER = build_parser()
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def subcommands(parser):
    found = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return next(found, {})


def table_rows(page, heading):
    """The cells of the table whose header has this cell, by column."""
    table = next(part for part in prose(page).split("\n\n") if f"| {heading} |" in part.partition("\n")[0])
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@every_page
def test_source_paths_exist(page):
    texts = [*spans(page), *(block.code for block in blocks(page) if block.language == "sh")]
    paths = {path for text in texts for path in SOURCE_PATH.findall(text)} - NOT_SOURCE
    assert not [path for path in paths if not any(ROOT.glob(path.rstrip("/")))]


@every_page
def test_command_lines_parse(page):
    lines = [line for block in blocks(page) if block.language == "sh" for line in block.code.splitlines()]
    for command in filter(None, (re.match(r"(?:\w+=\S+ )*kiln (.*?)(?: -- .*| > .*)?$", line) for line in lines)):
        assert PARSER.parse_args(shlex.split(command[1], comments=True)).handler, command[0]


@every_page
def test_commands_in_sentences_have_the_flags_that_they_are_given(page):
    """These may leave out required arguments, and so cannot be parsed."""
    for words in (span.split()[1:] for span in spans(page) if span.startswith("kiln ")):
        parser = PARSER
        while words and subcommands(parser):
            parser = subcommands(parser)[words.pop(0)]
        assert {word for word in words if word.startswith("-")} <= set(parser._option_string_actions), words


@every_page
def test_recipes_load_and_dotted_keys_exist(page, tmp_path):
    for block in (block for block in blocks(page) if block.language == "yaml"):
        (file := tmp_path / "recipe.yaml").write_text(block.code)
        load_recipe(file)
    keys = DEMO.flat()
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = (re.match(rf"(?:{sections})\.(?!py\b)\w+", span) for span in spans(page))
    assert {found[0] for found in named if found} <= set(keys)


@every_page
def test_python_names_can_be_imported(page):
    for name in re.findall(rf"\bkiln\.(?:{'|'.join(SOURCE_FOLDERS)})\.[\w.]*\w", " ".join(spans(page))):
        module, _, attribute = name.rpartition(".")
        assert hasattr(importlib.import_module(module), attribute), name


def test_every_variable_in_the_manual_is_read_somewhere():
    files = [path for folder in (*SOURCE_FOLDERS, "tests") for path in (ROOT / folder).rglob("*.py")]
    read, named = (
        {name for path in paths for name in re.findall(r"\bKILN_\w+", path.read_text())}
        for paths in ([*files, ROOT / "infra" / "compose.yaml"], PAGES)
    )
    assert named <= read


def test_every_page_command_and_api_name_is_listed():
    docs = ROOT / "docs"
    assert {page.name for page in PAGES[1:]} == set(re.findall(r"^\|.*\(docs/(\S+\.md)\)", prose(PAGES[0]), re.M))
    commands = " ".join(row["Command"] for row in table_rows(docs / "running.md", "Command"))
    assert set(re.findall(r"kiln (\w+)", commands)) == set(subcommands(PARSER))
    assert set(kiln.api.__all__) <= {span.partition("(")[0] for span in spans(docs / "python.md")}
    assert {row["Preset"] for row in table_rows(docs / "presets.md", "Preset")} == set(PRESETS)


def test_the_table_of_models_is_what_the_products_table_gives():
    assert (ROOT / "docs" / "models.md").read_text() == models_page()


def test_the_recipe_reference_is_what_the_model_gives():
    is_fresh = RECIPE_PAGE.read_text() == (page := recipe_page())
    assert is_fresh, "docs/recipe.md is stale. Rewrite it with: .venv/bin/python tests/support/recipe_page.py"
    assert all(f"| `{key.rpartition('.')[2]}` |" in page for key in DEMO.flat())


def test_the_table_of_stored_formats_has_each_ones_version():
    listed = {row["Defined in"]: row["Version"] for row in table_rows(ROOT / "docs" / "architecture.md", "Format")}
    declared = {
        str(path.relative_to(ROOT)): found[1]
        for path in (*(ROOT / "core").rglob("*.py"), *(ROOT / "serving").rglob("*.py"))
        if (found := re.search(r"^FORMAT_VERSION = (\d+)", path.read_text(), re.MULTILINE))
    }
    assert listed == declared | {"core/recipe.py": str(DEMO.format_version)}
