import re
from pathlib import Path

import pytest
import torch

from extras import language_model
from transformer import Config, DecoderOnlyTransformer, KVCache

TEXT = "".join(f"The {n % 7} cats of año {n % 7} say [EOS].\n" for n in range(200))


def test_it_learns_a_text_and_fewer_heads_shrink_the_cache(run_main, monkeypatch):
    monkeypatch.setattr(language_model, "BATCH", 4)
    Path("text").write_text(TEXT, encoding="utf-8")
    printed = run_main(language_model, "text", "--steps", "50", "--kv-heads", "1")
    assert float(re.search(r"perplexity: (\S+)", printed)[1]) < 2
    assert "cats of año" in printed and "say [EOS]." in printed
    assert f"Cache: {3 * 2 * 16 * 4} bytes" in printed  # layers, keys and values, head width, fp32


def test_a_long_sample_is_written_through_the_training_window(run_main, monkeypatch):
    lengths, forward = set(), DecoderOnlyTransformer.forward

    def watched(model, tokens, cache=None):
        lengths.add(tokens.size(1) + (cache.length if cache else 0))
        return forward(model, tokens, cache)

    monkeypatch.setattr(DecoderOnlyTransformer, "forward", watched)
    monkeypatch.setattr(language_model, "CONTEXT", 4)
    Path("text").write_text(TEXT, encoding="utf-8")
    run_main(language_model, "text", "--steps", "1", "--length", "7")
    assert max(lengths) == 4
    with pytest.raises(ValueError, match="--length must be more"):
        run_main(language_model, "text", "--length", "1")


def test_cached_sampling_draws_what_rereading_everything_draws():
    model = DecoderOnlyTransformer(Config(vocab_size=9, d_model=16, d_ff=16, kv_heads=2))
    text = torch.tensor([[3, 4]])
    torch.manual_seed(0)
    cached = language_model.sample(model.eval(), text, KVCache())
    torch.manual_seed(0)
    for _ in range(10):
        token = torch.multinomial((model(text)[:, -1] / 0.8).softmax(dim=-1), 1)
        text = torch.cat([text, token], dim=1)
    assert torch.equal(cached[:, :12], text)


def test_a_short_text_is_refused(run_main):
    Path("text").write_text("Too short.")
    with pytest.raises(ValueError, match="too short"):
        run_main(language_model, "text")
