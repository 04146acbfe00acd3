"""The documentation agrees with the code: public names, links and command options."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from counterlens import Settings
from counterlens.apps.cli.main import app
from counterlens.evaluation.tasks import TASKS
from counterlens.graph.methods import METHODS
from counterlens.graph.state import Result
from counterlens.programs.schema import SIGNATURES

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
ALL_TEXT = "".join(PAGES.values())


def extract_commands(markdown):
    """Return the arguments of each `counterlens` command in the shell blocks of `markdown`."""
    shell_text = "".join(re.findall(r"```(?:console|sh|bash)\n(.*?)```", markdown, re.DOTALL))
    return re.findall(r"^(?:\$ )?counterlens (.*)", shell_text, re.MULTILINE)


def extract_anchors(markdown):
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("names", [Settings.model_fields, Result.__annotations__, METHODS, TASKS, SIGNATURES])
def test_every_public_name_is_documented(names):
    assert [name for name in names if f"`{name}`" not in ALL_TEXT] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target_path = (page.parent / target).resolve() if target else page
        assert target_path.exists()
        if anchor:
            assert anchor in extract_anchors(PAGES.get(target_path, ""))


def test_readme_links_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in PAGES if page.parent.name == "docs" and f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("command_line", extract_commands(ALL_TEXT))
def test_documented_options_exist(command_line):
    command = get_command(app)
    arguments = shlex.split(command_line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    known_flags = {flag for parameter in command.params for flag in parameter.opts}
    assert {argument for argument in arguments if argument.startswith("--")} <= known_flags
