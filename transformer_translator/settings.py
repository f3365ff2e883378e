"""Everything that can be set about a run, and the presets."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, get_args

from transformer import Config

from .model_file import STARTER

TOY = str(STARTER.parent / "toy")
# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(vocab_size=500, d_model=64, d_ff=128, heads=2, encoder_layers=2, decoder_layers=2,
                  dropout=0.0, batch_tokens=1024, accumulate=1, lr=6e-3, muon_lr=0.01, steps=300,
                  data=TOY, out="runs/smoke", dropout_rise=0.0, min_count=0),
    "tiny":  dict(vocab_size=4000, d_model=128, d_ff=512, heads=4, encoder_layers=3,
                  decoder_layers=2, dropout=0.0, batch_tokens=1536, accumulate=1, lr=6e-3,
                  muon_lr=0.015, decay=0.5, positions="rotary", rotary_base=1000),
    "small": dict(vocab_size=8000, d_model=256, d_ff=768, heads=4, encoder_layers=5,
                  decoder_layers=2, dropout=0.0, batch_tokens=2048, accumulate=3, lr=4e-3,
                  muon_lr=9e-3, weight_decay=0.05, positions="rotary", rotary_base=1000),
    "base":  dict(vocab_size=16_000, d_model=384, d_ff=1536, heads=6, decoder_layers=3,
                  positions="rotary", rotary_base=1000),
    "paper": dict(pre_norm=False, batch_tokens=5000, accumulate=5, optimizer="adam", clip=0.0,
                  noam_warmup=4000, weight_decay=0.0, zero_init=False, dropout_rise=0.0,
                  min_count=0),
}
# A stored run that lacks a setting gets the default in Settings, so those never change. A better
# value for new runs goes into a preset, or here, beneath all presets.
NEW_RUN = dict(dropout_rise=0.025, min_count=10, drop_repeats=True, drop_copies=True,
               noam_at_lr=True, validation="validation,dev,valid,val")
# fmt: on
CHOICES = dict(preset=[*PRESETS], device=["auto", "cpu", "mps", "cuda"], optimizer=["muon", "adam"])
CHOICES |= {f.name: [*get_args(f.type)] for f in fields(Config) if get_args(f.type)}
BUDGETS = ["steps", "epochs", "minutes", "hours"]


def flag(default: Any, text: str, **rules: Any) -> Any:
    """A setting, with what its flag needs: its help, and the rules for its value.

    heading  starts a group in --help      zero   it may be 0
    below    its upper limit               fixed  it cannot change within a run
    share    it is at most 1
    """
    return field(default=default, metadata={"help": text, **rules})


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings(Config):
    """Each field is a flag of train.py. Those of the model take their defaults from Config."""

    vocab_size: int = flag(Config.vocab_size, "tokens shared by both languages", heading="model")
    d_model: int = flag(Config.d_model, "width of a token's vector")
    d_ff: int = flag(Config.d_ff, "width inside a feed-forward layer")
    heads: int = flag(Config.heads, "attention heads")
    kv_heads: int = flag(Config.kv_heads, "key/value heads; 0 gives every head its own", zero=True)
    encoder_layers: int = flag(Config.encoder_layers, "blocks in the encoder")
    decoder_layers: int = flag(Config.decoder_layers, "blocks in the decoder")
    pre_norm: bool = flag(Config.pre_norm, "norm before each sublayer, not after it")
    dropout: float = flag(Config.dropout, "share of activations zeroed", zero=True, below=1)
    attention: Any = flag(Config.attention, "one head, a list of heads, or all heads at once")
    positions: Any = flag(Config.positions, "how the model learns of word order")
    norm: Any = flag(Config.norm, "layer norm or RMSNorm")
    feed_forward: Any = flag(Config.feed_forward, "the kind of feed-forward layer")
    rotary_base: float = flag(Config.rotary_base, "the slowest rotary hand's positions per radian")

    source: str = flag("en", "language to translate from", heading="what to train", fixed=True)
    target: str = flag("es", "language to translate into", fixed=True)
    both_directions: bool = flag(False, "learn the way back too, in the same model", fixed=True)
    data: str = flag("Helsinki-NLP/opus-100", "your own file or folder, or a name on the Hub")
    init: str = flag("", "fine-tune this model: a model.pt, a run folder, or starter", fixed=True)
    out: str = flag("", "the run folder (default: runs/SOURCE-TARGET)")
    preset: str = flag("", "size and recipe (default: small on a CPU, base on a GPU)")
    device: str = flag("auto", "auto takes cuda, else mps, else cpu")
    wandb: bool = flag(False, "send the log to Weights & Biases too")

    hours: float = flag(8, "hours of training", heading="budget (give one)")
    minutes: float = flag(0, "minutes of training")
    epochs: float = flag(0, "passes over the training pairs")
    steps: int = flag(0, "updates of the weights")
    max_epochs: float = flag(0, "stop sooner after N passes (default: 40 if no budget)", zero=True)

    max_pairs: int = flag(0, "read only the first N pairs", heading="data", zero=True, fixed=True)
    max_length: int = flag(128, "drop training pairs with more tokens on a side", fixed=True)
    max_ratio: float = flag(2, "or with one side N times the other; 0: keep", zero=True, fixed=True)
    drop_repeats: bool = flag(False, "keep only the first of equal training pairs", fixed=True)
    drop_copies: bool = flag(False, "drop long pairs whose sides are the same", fixed=True)
    min_count: int = flag(0, "a new token must occur so often in the corpus", zero=True, fixed=True)
    validation: str = flag("validation", "names for the validation split on the Hub", fixed=True)
    eval_sentences: int = flag(500, "sentences in an evaluation; 0 for all", zero=True, fixed=True)

    batch_tokens: int = flag(4096, "tokens in a batch; sets the memory needed", heading="recipe")
    accumulate: int = flag(2, "batches in one update")
    optimizer: str = flag("muon", "muon is for the blocks' matrices; Adam has the rest", fixed=True)
    lr: float = flag(1e-3, "Adam's peak learning rate")
    muon_lr: float = flag(4e-3, "Muon's peak learning rate")
    momentum: float = flag(0.95, "share of Muon's running average that an update keeps", below=1)
    weight_decay: float = flag(0.025, "matrices shrink by this times their rate", zero=True)
    warmup: float = flag(0.03, "share of the budget in which the learning rate rises", share=True)
    decay: float = flag(0.7, "share of the budget in which it falls", share=True)
    noam_warmup: int = flag(0, "the paper's schedule instead, with N warm-up steps", zero=True)
    zero_init: bool = flag(True, "start every sublayer's output matrix at zero")
    label_smoothing: float = flag(0.1, "probability spread over all tokens", zero=True, below=1)
    dropout_rise: float = flag(0, "how fast dropout grows with the passes made", zero=True, below=1)
    clip: float = flag(1.0, "largest gradient norm; 0 for no limit", zero=True)
    seed: int = flag(0, "fixes the first weights, the order of batches, and dropout", zero=True)
    noam_at_lr: bool = flag(False, "--noam-warmup peaks at --lr; else at its equation's rate")
    general: float = flag(0, "everyday en-es pairs for each of yours", zero=True, fixed=True)
# fmt: on


SHAPE = [f.name for f in fields(Config) if f.name != "dropout"]
FIXED = SHAPE + [f.name for f in fields(Settings) if f.metadata.get("fixed")]


def model_config(s: Settings, vocab_size: int) -> Config:
    """The model's part of the settings. A small corpus may not fill the vocabulary asked for."""
    asked = {f.name: getattr(s, f.name) for f in fields(Config)}
    return replace(Config(**asked), vocab_size=vocab_size)
