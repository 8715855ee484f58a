"""The docs' examples run and print what the docs show, and their links lead somewhere.

A page's `python` blocks are one program. An `output` block shows what that prints, and a `console`
block shows h5fast's commands with what they print. The docs call the working folder /data.
"""

import re
import shlex
from pathlib import Path

import pytest
from oracle import run_python

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


def example_of(page):
    """The page's program, and what the page shows as its output."""
    program, shown = "", ""
    for language, text in BLOCK.findall(page.read_text()):
        assert language not in ("py", "pycon"), f"{page} has an example that would not be run"
        if language == "python":
            program += text
        elif language == "output":
            shown += text
        elif language == "console":
            command, _, printed = text.partition("\n")
            words = shlex.split(command.removeprefix("$ "))
            program += "import subprocess, sys\n"
            program += f"subprocess.run([sys.executable, '-m', *{words}], check=True)\n"
            shown += printed
    return program, shown


@pytest.mark.parametrize("page", [page for page in PAGES if any(example_of(page))], ids=name_of)
def test_examples(page, tmp_path, monkeypatch):
    program, shown = example_of(page)
    for module in re.findall(r"^(?:from|import) (torch|accelerate|jax)\b", program, re.M):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    Path("page.py").write_text(program)
    printed = run_python(
        "import runpy; runpy.run_path('page.py', run_name='__main__')", PYTHONUNBUFFERED="1"
    )
    assert printed.replace(str(Path.cwd()), "/data") == shown.strip()


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_pointers_from_source_to_docs():
    sources = [
        path
        for folder in ("h5fast", "csrc", "bench", "examples", "fuzz", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".h", ".cpp")
    ]
    pointers = {
        found for path in sources for found in re.findall(r"docs/[\w/-]+\.\w+", path.read_text())
    }
    assert pointers
    assert [pointer for pointer in pointers if not (ROOT / pointer).exists()] == []
