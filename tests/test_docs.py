"""The manual says what the code does."""

import re

import pytest
from conftest import ROOT, arms_of

import nanokimi

REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_lists_every_public_name():
    assert all(f"`{name}(" in REFERENCE for name in nanokimi.__all__)


def test_the_library_example_learns_its_line(capsys):
    exec(re.findall(r"```python\n(.*?)```", REFERENCE, re.DOTALL)[-1], {})
    assert "or not to be" in capsys.readouterr().out


def links(page):
    """Each link within the repository: the file that it leads to, and the heading's anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_every_page_and_picture_is_linked():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert {*ROOT.glob("docs/*.md"), *ROOT.glob("docs/images/*")} - linked == set()


@pytest.mark.parametrize("name", ["speedrun", "k3"])
def test_the_variants_of_an_ablation_are_read_on_top_of_its_config(name, text):
    parts = sorted(ROOT.glob(f"config/{name}_parts/*.py"))[-3:]
    shared = [str(ROOT / f"config/{name}_ablation.py"), f"--dataset={text}", "--block_size=32"]
    arms = arms_of([*shared, "--variants=" + ",".join(map(str, parts))])
    assert [(arm.name, arm.cfg.model) for arm in arms] == [(part.stem, name) for part in parts]
