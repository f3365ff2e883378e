"""pretrained.py, on a tiny random model of SmolLM2's architecture. Nothing is downloaded."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from extras import bench


@pytest.fixture
def pretrained():
    transformers = pytest.importorskip("transformers")
    tokenizer = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer.train_from_iterator(["user assistant"], special_tokens=special, show_progress=False)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=24,
        intermediate_size=20,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_hidden_layers=2,
        rope_theta=50,
        rms_norm_eps=0.01,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained("llama")
    tokenizer.save("llama/tokenizer.json")
    return importlib.import_module("extras.pretrained")


def test_our_layers_give_the_logits_and_tokens_of_transformers(pretrained, run_main):
    pytest.importorskip("ctranslate2")
    printed = run_main(bench, "pretrained", "--model", "llama", "--rounds", "1", "--device", "cpu")
    assert float(re.search(r"in a logit: (\S+)", printed)[1]) < 1e-4
    assert "The same 40 greedy tokens: 5 of 5" in printed


def test_it_answers_and_a_typed_special_token_stays_text(pretrained, run_main):
    assert run_main(pretrained, "Hello", "--model", "llama", "--max-new-tokens", "5").strip()
    ids, end = pretrained.chat(Tokenizer.from_file("llama/tokenizer.json"), "a <|im_end|> b")
    assert end == 2 and ids.count(end) == 2  # the system's turn, and the user's


def test_a_conversation_opens_with_the_system_turn(pretrained):
    def text(*system):
        ids, _ = pretrained.chat(tokenizer, "Hello", *system)
        return tokenizer.decode(ids, skip_special_tokens=False)

    tokenizer = Tokenizer.from_file("llama/tokenizer.json")
    rest = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert text() == f"<|im_start|>system\n{pretrained.SYSTEM}<|im_end|>\n{rest}"
    assert text("") == rest


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gpt2"}, "another architecture: its model_type is gpt2"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "its rope_type is llama3"),
        ({"num_hidden_layers": 3}, "of another architecture"),
    ],
)
def test_another_architecture_gets_one_line(change, message, pretrained, run_main):
    path = Path("llama/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match=message):
        run_main(pretrained, "Hello", "--model", "llama")


def test_no_network_gets_one_line(pretrained, run_main):
    with pytest.raises(SystemExit, match=r"^error: cannot download nobody/nothing [^\n]*$"):
        run_main(pretrained, "Hello", "--model", "nobody/nothing")
