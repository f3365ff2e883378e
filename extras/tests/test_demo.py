"""The demo page, in a real browser."""

import importlib
import os
import re
import shutil
import socket
import threading
from urllib.parse import urlsplit

import pytest
import torch

from transformer_translator.model_file import STARTER, load_model
from transformer_translator.translator import Translator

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


@pytest.fixture(scope="module")
def api():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=60_000)
    return api


@pytest.fixture(scope="module")
def page(demo, api, tmp_path_factory):
    """The page, with the starter and with a model whose weights are noise."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser and not os.environ.get("NEEDS_BROWSER"):  # CI sets it, so as never to skip
        pytest.skip("needs Chromium")
    folder, noise = tmp_path_factory.mktemp("noise"), load_model(STARTER)
    torch.manual_seed(0)
    noise["weights"]["embedding.table"].normal_()
    torch.save(noise, folder / "model.pt")
    with pytest.MonkeyPatch.context() as patch, api.sync_playwright() as playwright:
        patch.setenv("GRADIO_TEMP_DIR", str(folder))
        app = demo.build([STARTER, folder])
        _, address, shared = demo.launch(app, prevent_thread_lock=True)
        assert urlsplit(address).hostname == "127.0.0.1" and not (shared or app.analytics_enabled)
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        api.expect(page.locator("#heatmap img")).to_be_visible()
        yield page
        app.close()


def ask(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    page.click("#translate")


def choose(page, label, option):
    page.get_by_label(label).click()
    page.get_by_role("option", name=option).first.click()


def test_the_page_names_its_model_and_the_result_follows_the_controls(
    page, api, starter, monkeypatch
):
    output, expected = page.get_by_label("Translation"), starter.translate(["I like it."])[0]
    api.expect(page.locator("#about")).to_contain_text("en → es, starter")
    page.get_by_label("Text", exact=True).fill("I like it.")
    page.keyboard.press("Control+Enter")
    api.expect(output).to_have_value(expected)
    choose(page, "Languages and model", "noise")
    api.expect(page.locator("#about")).to_contain_text("noise")
    api.expect(output).not_to_have_value(expected)
    choose(page, "Languages and model", "starter")
    api.expect(output).to_have_value(expected)
    monkeypatch.setattr(Translator, "translate", lambda *_, to, beam, **__: [f"{to} {beam!r}"])
    for way, beam in ("es → en", "2"), ("en → es", "4"):
        choose(page, "Languages and model", f"{way}, starter")
        api.expect(output).to_have_value(re.compile(f"^{way[-2:]}"))
        choose(page, "Beam width", beam)
        api.expect(output).to_have_value(f"{way[-2:]} {beam}")


def test_a_click_during_a_run_translates_the_newest_text(page, api, monkeypatch):
    started, clicked = threading.Event(), threading.Event()

    def slow(self, texts, **_):
        started.set()
        assert clicked.wait(60)
        return [text.upper() for text in texts]

    monkeypatch.setattr(Translator, "translate", slow)
    ask(page, "first")
    while not started.is_set():
        page.wait_for_timeout(50)
    ask(page, "second")
    page.wait_for_timeout(300)
    clicked.set()
    api.expect(page.get_by_label("Translation")).to_have_value("SECOND")


def test_pasted_text_is_treated_as_on_the_command_line(page, api, starter):
    lines = ["<b>Write to ana@example.org today.</b> 🙂", "It costs $4.75.", "你好"]
    ask(page, "\n".join(lines))
    api.expect(page.get_by_label("Translation")).to_have_value("\n".join(starter.translate(lines)))
    api.expect(page.locator("#note")).to_contain_text("line 3: text in a script")
    for text, note in ("", "Type some text"), ("a " * 5000, "10,000 char"), ("42", "no words"):
        ask(page, text)
        api.expect(page.locator("#note")).to_contain_text(note)


def test_messages_are_in_view_and_an_old_result_is_marked(page, api):
    page.set_viewport_size({"width": 1280, "height": 800})
    for text, note in ("word\n" * 600, "3,000 char"), ("No sé dónde está mi perro.", "es → en"):
        ask(page, text)
        api.expect(page.locator("#note")).to_contain_text(note)
        api.expect(page.locator("#note")).to_be_in_viewport(ratio=1)
    api.expect(page.locator("#heatmap")).to_contain_text("[EOS] ends a sentence")
    output = page.get_by_label("Translation")
    api.expect(output).to_have_css("opacity", "1")
    page.get_by_label("Text", exact=True).fill("Another text.")
    api.expect(output).to_have_css("opacity", "0.3")
    page.click("#translate")
    api.expect(output).to_have_css("opacity", "1")


def test_a_long_sentences_heatmap_is_not_shrunk_past_reading(page, api):
    ask(page, "My old friend and his brother want to see the big city in the north, " * 3)
    api.expect(page.locator("#note")).not_to_contain_text("no words")
    image = page.locator("#heatmap img")
    api.expect(image).to_be_visible()
    page.set_viewport_size({"width": 400, "height": 720})
    assert image.evaluate("image => image.clientWidth / image.naturalWidth") > 0.65
    page.set_viewport_size({"width": 1280, "height": 720})


def test_a_port_in_use_gets_one_line(demo, run_main):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with pytest.raises(ValueError, match=f"^port {port} is in use.*--port$"):
            run_main(demo, "--model", "starter", "--port", port)


def test_the_tokenizers_tab(page, api):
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
    sample.fill("año 🦉")
    for shown in "ño", "4 of 4)", "takes several tokens":
        api.expect(views).to_contain_text(shown)
    assert "Ã" not in page.locator("body").inner_text()
    sample.fill("❤️ 👩‍🚀")
    for shown in "⟨variation selector-16⟩", "⟨zero width joiner⟩(byte":
        api.expect(views).to_contain_text(shown)
    sample.fill("a")
    api.expect(page.locator("#merged")).to_contain_text("Step 0 of 1")
    page.get_by_label("range slider for Merges made").press("End")
    api.expect(page.locator("#merged")).to_contain_text("1 piece.")
    page.get_by_role("tab", name="Translate").click()
