"""The demo page, in a real browser."""

import importlib
import os
import shutil
from urllib.parse import urlsplit

import pytest

from transformer_translator.model_file import STARTER

MARKUP = '<img src=x onerror="document.title=1"> **b** $x$'
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def demo():
    pytest.importorskip("gradio")
    return importlib.import_module("extras.demo")


@pytest.mark.parametrize("text", ["The unhappiest señora sings.", "aaaa 日本 [EOS] 3.50 it's"])
def test_the_merge_walk_goes_from_bytes_to_the_tokenizers_own_pieces(text, demo, starter):
    steps = demo.merge_steps(starter.tokenizer, text)
    assert len(steps[0][2]) == len(text.encode()) + 1  # with the space in front
    assert steps[-1][2] == starter.tokenizer.encode(text).tokens


def test_the_page(demo, starter, monkeypatch):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser and not os.environ.get("NEEDS_BROWSER"):  # CI sets it, so as never to skip
        pytest.skip("needs Chromium")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=60_000)
    monkeypatch.setenv("GRADIO_TEMP_DIR", os.getcwd())
    app = demo.build([STARTER])
    _, address, shared = demo.launch(app, prevent_thread_lock=True)
    assert urlsplit(address).hostname == "127.0.0.1" and not shared and not app.analytics_enabled
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        output = page.get_by_label("Translation")
        api.expect(output).to_have_value(starter.translate(["The red house is big."])[0])
        api.expect(page.locator("#heatmap img")).to_be_visible()
        for text, note in ("", "Type some text"), ("a " * 5000, "10,000 char"), ("42", "no words"):
            page.get_by_label("Text", exact=True).fill(text)
            page.click("#translate")
            api.expect(page.locator("#note")).to_contain_text(note)
        api.expect(output).to_have_value("42")

        page.get_by_role("tab", name="Tokenizer").click()
        sample, views = page.get_by_label("Text to cut up"), page.locator("#views")
        sample.fill("the house")
        for count in "Characters: 9", "Words: 2", "Subwords: 2":
            api.expect(views).to_contain_text(count)
        api.expect(page.locator("#merged .chip")).to_have_count(10)
        page.get_by_label("range slider for Merges made").press("End")
        api.expect(page.locator("#merged .chip")).to_have_count(2)
        page.get_by_label("number input for Merges made").fill("")
        api.expect(page.locator("#merged .chip")).to_have_count(10)
        sample.fill(MARKUP)
        api.expect(views).to_contain_text('onerror="document.title=1">')
        api.expect(views).to_contain_text("**b**")
        assert views.locator("img").count() == 0 and page.title() == "Transformer translator"
    app.close()
