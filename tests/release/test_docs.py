import re

import pytest

from coach_pipeline import OwlVitParams
from coach_pipeline.home.settings import merge_params, merge_settings, read_home
from docs import tables
from tests.support import manual
from tests.support.helpers import ROOT


def test_the_tables_match_the_parameters():
    assert tables.PAGE.read_text() == tables.render(), "run `make docs`"


@pytest.mark.parametrize("page", [*manual.PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_every_example_is_run_or_says_why_not():
    # The commands in performance.md take hours.
    followed = {*manual.ON_IMAGES, *manual.ON_PUZZLES, "tutorial", "performance"}
    assert {page.stem for page in manual.PAGES if manual.runnable(page.stem)} == followed
    for excuse in filter(None, (example.excuse for example in manual.examples())):
        tests = re.findall(r"tests/[\w/]+\.py", excuse)
        assert excuse.startswith("Not run: ") or (tests and all((ROOT / t).exists() for t in tests))


@pytest.mark.parametrize(
    "example",
    [e for e in manual.examples() if e.language == "yaml" and e.page != "station"],
    ids=lambda e: e.page,
)
def test_every_example_of_settings_is_accepted(example, tmp_path):
    (tmp_path / "coach.yaml").write_text(example.text)
    layer, own = read_home(tmp_path)
    read = merge_settings([layer]), merge_params([layer], OwlVitParams, "owlvit"), own
    assert any(part.model_fields_set for part in read)


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"\| `(coach_\w+)/(.*?) \|", page)
    named = {(package, name) for package, row in rows for name in re.findall(r"(\w+)`", row)}
    assert named == {path.parts[-3:-1] for path in ROOT.glob("coach_*/*/__init__.py")}
