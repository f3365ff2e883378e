"""Train a translator on parallel text. `python train.py --help` lists the settings.

This file is the recipe: to change how the model learns, edit it here. Start at Run.step(), which is
one update of the weights, and then read train(), the loop around it. The layers are in
transformer.py. Flags, files, logs and scores are in transformer_translator/, which you can skip.
"""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from transformer import (
    PAD,
    ChunkedLoss,
    Config,
    Muon,
    Transformer,
    budget_schedule,
    noam_schedule,
    pick_device,
    pick_precision,
    shift_right,
)
from transformer_translator import checkpoint, compat, guards, log, scoring
from transformer_translator.batches import Feed
from transformer_translator.commands import run_command
from transformer_translator.corpus import load_corpus
from transformer_translator.flags import parse_flags
from transformer_translator.launch import launch
from transformer_translator.planning import make_settings
from transformer_translator.precision import mixed_precision
from transformer_translator.settings import Settings, model_config


class Run:
    """A model in training."""

    def __init__(self, s: Settings) -> None:
        self.settings = s
        self.device = pick_device(s.device)
        self.precision = pick_precision(self.device)
        self.saver = checkpoint.Saver(self)
        saved = self.saver.open_folder()  # empty, unless this run goes on from an earlier one
        self.corpus = load_corpus(s)

        torch.manual_seed(s.seed)
        config = model_config(s, vocab_size=self.corpus.tokenizer().get_vocab_size())
        self.model = self.make_model(config).to(self.device)
        self.optimizers = self.make_optimizers()
        # Small gradients vanish in fp16, so there the scaler multiplies the loss. Else it is idle.
        self.scaler = torch.amp.GradScaler(enabled=self.precision == torch.float16)

        self.state = self.saver.restore(saved)  # steps, epochs and seconds spent, and the budget
        self.feed = Feed(self)
        self.logbook = log.Logbook(self)
        self.scorer = scoring.Scorer(self)
        self.guard = guards.Guard(self)

    def make_model(self, config: Config) -> Transformer:
        model = Transformer(config)
        if self.settings.zero_init:
            for name, parameter in model.named_parameters():
                if ".output." in name:  # a sublayer's last layer: blocks begin by changing nothing
                    torch.nn.init.zeros_(parameter)
            # A token then meets its own row of the embedding table, and predicts itself: the wider
            # the model, the more firmly. Above the tuned width of 128, a fainter table offsets it.
            model.embedding.table.data *= min(1, 128 / config.d_model)
        return model

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        """Muon for the blocks' matrices, and Adam for the rest: embeddings, biases and norms."""
        s, named = self.settings, list(self.model.named_parameters())
        matrices = [p for name, p in named if p.ndim == 2 and "embedding" not in name]
        others = [p for name, p in named if p.ndim != 2 or "embedding" in name]
        fused = self.device.type != "mps"  # there the fused kernel is still a prototype
        adam = torch.optim.AdamW(others, s.lr, (0.9, 0.98), eps=1e-9, weight_decay=0, fused=fused)
        if s.optimizer == "adam":
            adam.add_param_group({"params": matrices, "weight_decay": s.weight_decay})
            return [adam]
        return [
            adam,
            Muon(matrices, lr=s.muon_lr, momentum=s.momentum, weight_decay=s.weight_decay),
        ]

    def step(self) -> None:
        """One update of the weights, from the next `accumulate` batches."""
        s = self.settings
        torch.manual_seed(s.seed * 1_000_003 + self.state.steps)  # the same dropout after a resume
        self.set_learning_rates()
        self.set_dropout()
        try:
            totals = self.backward([self.feed.next_batch() for _ in range(s.accumulate)])
        except RuntimeError as error:
            self.guard.excuse_lack_of_memory(error)  # skips these batches; raises any other error
        else:
            self.update(totals)
        self.model.zero_grad()
        self.state.steps += 1

    def set_learning_rates(self) -> None:
        """Each optimizer gets the same share of its own peak rate."""
        s = self.settings
        share = max(0.01, budget_schedule(self.state.progress(), warmup=s.warmup, decay=s.decay))
        if s.noam_warmup:
            rate = noam_schedule(
                self.state.steps + 1, d_model=s.d_model, warmup_steps=s.noam_warmup
            )
            share = rate / s.lr
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = share * optimizer.defaults["lr"]

    def set_dropout(self) -> None:
        """More with each pass over the corpus, above all if the model could learn it by heart."""
        s, weights = self.settings, sum(parameter.numel() for parameter in self.model.parameters())
        weights_per_token = weights / self.corpus.facts["tokens"]
        doublings = math.log2(1 + int(self.state.epochs))  # 0 in the first pass, 3 in the eighth
        rate = min(0.3, s.dropout_rise * math.sqrt(weights_per_token) * doublings)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout) and s.dropout_rise:
                module.p = max(s.dropout, rate if rate > 0.03 else 0)  # less is not worth its time

    def loss(self, model: Transformer, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The loss summed over the target's tokens, with label smoothing and without."""
        memory, source_mask = model.encode(source)  # [sentences, tokens] -> a vector for each
        x = model.decode(shift_right(target), memory, source_mask)  # fed the truth, one token late
        # Score the vocabulary, and take the cross-entropy with the true next tokens.
        table, smoothing = model.embedding.table, self.settings.label_smoothing
        return ChunkedLoss.apply(x.flatten(0, 1), table, target.flatten(), smoothing)

    def backward(self, batches: list[Tensor]) -> Tensor:
        """Add up gradients as if the batches were one. Returns [loss, unsmoothed loss, tokens]."""
        pairs = [self.corpus.pairs.batch(rows, self.device) for rows in batches]  # source, target
        tokens = torch.stack([(target != PAD).sum() for _, target in pairs]).sum()
        losses = torch.zeros(2, device=self.device)
        for source, target in pairs:
            with self.autocast():
                loss, unsmoothed = self.loss(self.model, source, target)
            self.scaler.scale(loss / tokens).backward()
            losses += torch.stack([loss, unsmoothed]).detach()
        return torch.cat([losses, tokens[None]])

    def update(self, totals: Tensor) -> None:
        """Clip the gradients and follow them."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip or 1e30)
        totals = self.guard.discard_unless_finite(norm, totals)  # a NaN zeroes all the gradients
        self.logbook.totals += totals
        with self.autocast():  # for Muon's matrix products
            for optimizer in self.optimizers:
                optimizer.step()
        self.scaler.update()

    def autocast(self) -> AbstractContextManager[None]:
        """Matrix products in 16 bits, where the device makes that faster."""
        return mixed_precision(self.device, self.precision)


def train(run: Run) -> None:
    """Step until the budget is spent, and now and then evaluate and save."""
    state, guard, scorer, saver = run.state, run.guard, run.scorer, run.saver
    guard.rehearse()  # whatever can fail should fail now, not at three in the morning
    saver.checkpoint()
    if not state.best:  # no score yet
        scorer.evaluate()
        saver.checkpoint()

    guard.count_time()
    while state.progress() < 1:
        run.step()
        guard.count_time()
        run.logbook.report()
        with guard.surviving_a_full_disk():
            if state.evaluation_is_due():
                scorer.evaluate()  # keeps the best weights so far in model.pt
                saver.checkpoint()  # keeps the latest in resume.pt
            elif saver.is_due():
                saver.checkpoint()
        if guard.stopping:  # Ctrl-C
            guard.save_and_exit()

    saver.checkpoint()
    guard.release_ctrl_c()
    scorer.evaluate()
    scorer.test()
    state.finished = True
    saver.checkpoint()


def main(kind: type[Run] = Run) -> None:
    run_command(lambda: launch(make_settings(parse_flags()), kind, train))


compat.restore_names("train", globals())  # for programs that import what has moved from here

if __name__ == "__main__":
    main()
