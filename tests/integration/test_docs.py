"""The manual's examples run as printed, and its links resolve."""

import re
import shlex
import subprocess
import sys

import pytest

import stangen
from tests.helpers.paths import ROOT_DIRECTORY

ROOT = ROOT_DIRECTORY
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("README.md", "fits/oral_one/report.html"),
        ("docs/generated-program.md", "generated/oral_one.data.json"),
        pytest.param("docs/borrowing.md", "tipping.md", marks=pytest.mark.validation),
        pytest.param(
            "docs/tutorial-somatrogon.md", "doses/doses.csv", marks=pytest.mark.validation
        ),
        pytest.param(
            "docs/tutorial-bcva.md", "fits/trial/report.html", marks=pytest.mark.validation
        ),
    ],
)
def test_a_pages_commands_run_in_an_empty_directory(page, output, tmp_path):
    for block in find_code_blocks(ROOT / page, "yaml"):
        if name := re.match(r"# (\w+\.yaml)\n", block):  # a file that the reader is to save
            (tmp_path / name[1]).write_text(block, encoding="utf-8")
    for line in "".join(find_code_blocks(ROOT / page, "sh")).splitlines():
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
    assert (tmp_path / output).stat().st_size > 0


def test_the_readmes_spec_is_the_one_that_init_writes(tmp_path):
    stangen.init("oral_one", tmp_path)
    (tmp_path / "readme.yaml").write_text(
        find_code_blocks(ROOT / "README.md", "yaml")[0], encoding="utf-8"
    )
    documented, written = (
        re.sub(r"(?m)^//.*\n", "", stangen.render(tmp_path / name)["oral_one.stan"])
        for name in ("readme.yaml", "oral_one.yaml")
    )
    assert documented == written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
