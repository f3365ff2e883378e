import re

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "starter/README.md", *ROOT.glob("docs/*.md")]


def test_the_readmes_snippets_run_and_print_what_they_say(capsys):
    snippets = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", snippet)


def test_every_link_leads_to_a_file():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            is_optional = "extras/" in link and not (ROOT / "extras").exists()
            assert is_optional or (page.parent / link).exists(), f"{page.name} links to {link}"
