import re
import shlex

import translate
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "starter/README.md", *ROOT.glob("docs/*.md")]


def test_the_readmes_snippets_run_and_print_what_they_say(capsys):
    snippets = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", snippet)


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            path = page.parent / link if link else page
            is_optional = "extras/" in link and not (ROOT / "extras").exists()
            assert is_optional or path.exists(), f"{page.name} links to {link}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_opens_with_what_the_starter_really_says(run_main):
    opening = PAGES[0].read_text("utf-8").split("```")[1]
    examples = re.findall(r"\$ python translate.py (.*)\n([^$]*)", opening)
    assert len(examples) == 2
    for arguments, output in examples:
        assert run_main(translate, "--device", "cpu", *shlex.split(arguments)) == output
