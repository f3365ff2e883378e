"""Train a translator on parallel text. `python train.py --help` lists the settings.

This file is the recipe: to change how the model learns, edit it here. Run.step() is one update of
the weights, train() is the loop around it, and main() turns the flags into a Run and trains it. The
layers are in transformer.py; flags, files, logs and scores are in transformer_translator/.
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
from transformer_translator.run import OldNames
from transformer_translator.settings import Settings, model_config


class Run(OldNames):  # the base class only keeps programs for earlier releases working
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
        self.feed = Feed(self)  # deals the batches
        self.logbook = log.Logbook(self)  # prints, and writes log.jsonl
        self.scorer = scoring.Scorer(self)  # measures loss and BLEU on held-out sentences
        self.guard = guards.Guard(self)  # watches for NaNs, lack of memory and Ctrl-C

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
        muon = Muon(matrices, lr=s.muon_lr, momentum=s.momentum, weight_decay=s.weight_decay)
        return [adam, muon]

    def step(self) -> None:
        """One update: training_step() of transformer.py, at full size. Its parts follow in turn."""
        s = self.settings
        # A seed for each step gives the same dropout after a resume. The factor keeps runs apart.
        torch.manual_seed(s.seed * 1_000_003 + self.state.steps)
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
        if s.noam_warmup:
            sizes = dict(d_model=s.d_model, warmup_steps=s.noam_warmup)
            peak = noam_schedule(s.noam_warmup, **sizes) if s.noam_at_lr else s.lr
            share = noam_schedule(self.state.steps + 1, **sizes) / peak
        else:
            share = budget_schedule(self.state.progress(), warmup=s.warmup, decay=s.decay)
            share = max(0.01, share)  # at a rate of 0, the first step would be wasted
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = share * optimizer.defaults["lr"]

    def set_dropout(self) -> None:
        """Only text that is seen again can be learnt by heart, so dropout grows with the passes.

        It grows faster where there are many weights for each token. This is a rule of thumb.
        """
        s, weights = self.settings, sum(parameter.numel() for parameter in self.model.parameters())
        if not s.dropout_rise:
            return
        weights_per_token = weights / self.corpus.facts["tokens"]
        doublings = math.log2(1 + int(self.state.epochs))  # 0 in the first pass, 3 in the eighth
        rate = s.dropout_rise * math.sqrt(weights_per_token) * doublings
        rate = min(rate, 0.3)  # the paper's highest, that of its big model
        rate = rate if rate > 0.03 else 0  # any dropout at all slows a CPU, and so little is no use
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = max(s.dropout, rate)

    def backward(self, batches: list[Tensor]) -> Tensor:
        """Add up the gradients of the loss per token, as if the batches were one.

        A batch is [B] row numbers of the corpus. Returns [loss, unsmoothed loss, tokens] for the
        log, as a tensor: reading a number from a GPU would make us wait for it.
        """
        pairs = [self.corpus.pairs.batch(rows, self.device) for rows in batches]
        tokens = torch.stack([(target != PAD).sum() for _, target in pairs]).sum()
        losses = torch.zeros(2, device=self.device)
        for source, target in pairs:  # [B, S] and [B, T]
            with self.autocast():
                loss, unsmoothed = self.loss(self.model, source, target)
            self.scaler.scale(loss / tokens).backward()
            losses += torch.stack([loss, unsmoothed]).detach()
        return torch.cat([losses, tokens[None]])

    def autocast(self) -> AbstractContextManager[None]:
        """Matrix products in 16 bits, where the device makes that faster."""
        return mixed_precision(self.device, self.precision)

    def loss(self, model: Transformer, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Cross-entropy, summed over the target's tokens, with label smoothing and without."""
        memory, source_mask = model.encode(source)  # [B, S, D]
        x = model.decode(shift_right(target), memory, source_mask)  # [B, T, D], fed the truth
        table, smoothing = model.embedding.table, self.settings.label_smoothing
        # ChunkedLoss computes these two lines a few rows at a time, since the logits are so large:
        #     logits = x @ table.T                                   [B, T, V]
        #     loss = smoothed_loss(logits.log_softmax(dim=-1), target, smoothing)
        return ChunkedLoss.apply(x.flatten(0, 1), table, target.flatten(), smoothing)

    def update(self, totals: Tensor) -> None:
        """Shorten the gradient if it is too long, and follow it. `totals` is from backward()."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        longest = self.settings.clip or math.inf  # 0 means no limit
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), longest)
        # The usual scaler.step() catches a NaN only in fp16, and waits for the GPU to find out. The
        # guard zeroes such a gradient in any precision without waiting, so we can always step.
        self.logbook.totals += self.guard.discard_unless_finite(norm, totals)
        with self.autocast():  # for Muon's matrix products
            for optimizer in self.optimizers:
                optimizer.step()
        self.scaler.update()


def evaluate(run: Run) -> None:
    """Score the model on validation sentences, keep it if it is the best yet, and save the run."""
    scores = run.scorer.validate()
    if run.state.is_best(scores):
        run.saver.keep_best(scores)  # model.pt, for translating
    run.saver.checkpoint()  # resume.pt, with the latest weights, for going on


def train(run: Run) -> None:
    """Step until the budget is spent, and now and then evaluate and save."""
    state, guard, logbook, saver = run.state, run.guard, run.logbook, run.saver
    guard.rehearse()  # whatever can fail should fail now, not at three in the morning
    saver.checkpoint()  # from here on, the same command resumes
    if not state.best:
        evaluate(run)  # the score to beat

    guard.count_time()
    while state.progress() < 1 and not guard.stopping:  # Ctrl-C, or a should_stop() of your own
        run.step()
        guard.count_time()
        if logbook.is_due() or guard.stopping:  # only now and then, since it waits for the GPU
            guard.stop_if_diverged()
        logbook.report()
        with guard.surviving_a_full_disk():
            if state.evaluation_is_due():
                evaluate(run)
            elif saver.is_due():
                saver.checkpoint()
    logbook.close()
    if guard.signals:
        guard.save_and_exit()

    saver.checkpoint()  # the last scores take minutes, and Ctrl-C may now just quit
    guard.release_ctrl_c()
    evaluate(run)
    if state.progress() == 1:
        run.scorer.test()
        state.finished = True
        saver.checkpoint()


def main(kind: type[Run] | list[str] = Run, flags: list[str] | None = None) -> None:
    """The command. In a notebook, main(["--preset", "smoke"]); or main(MyRun, ["--steps", "9"])."""
    run_class, flags = (Run, kind) if isinstance(kind, list) else (kind, flags)
    # launch() locks the run's folder, and calls train(run_class(settings)).
    run_command(lambda: launch(make_settings(parse_flags(flags)), run_class, train))


compat.restore_names("train", globals())  # for programs that import what has moved from here

if __name__ == "__main__":
    main()
