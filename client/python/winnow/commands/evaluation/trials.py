"""Runs every task under every setting."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm
from transformers import DynamicCache

from winnow.client import Client
from winnow.commands.evaluation.probe import Bench, Probe, Setting
from winnow.commands.evaluation.tasks import Task
from winnow.transformers.interfaces import CACHE_ARGUMENT
from winnow.transformers.verification import can_verify

DRAFTS = 8
_MOST_VERIFIED_TOKENS = 64


@dataclass
class Samples:
    """What one setting gave: an entry per text, or per code."""

    log_perplexity: dict[str, float] = field(default_factory=dict)
    kl: dict[str, float] = field(default_factory=dict)
    agreement: dict[str, float] = field(default_factory=dict)
    read: dict[str, float] = field(default_factory=dict)  # As a share of the dense bytes.
    kept_mass: dict[str, float] = field(default_factory=dict)
    estimated_mass: dict[str, float] = field(default_factory=dict)
    mass_error: dict[str, float] = field(default_factory=dict)  # Mean absolute, per head and step.
    passkey_nll: list[float] = field(default_factory=list)
    passkey_found: list[bool] = field(default_factory=list)
    numbers_nll: list[float] = field(default_factory=list)
    numbers_found: list[bool] = field(default_factory=list)
    hex_nll: list[float] = field(default_factory=list)
    hex_found: list[bool] = field(default_factory=list)
    # Of free generation: the KL from dense along it, and its share of 4-grams that came before.
    drift: dict[str, float] = field(default_factory=dict)
    repeats: dict[str, float] = field(default_factory=dict)
    accepted: dict[str, float] = field(default_factory=dict)  # Of verified decoding's drafts.


@torch.inference_mode()
def run_trials(
    model: Any, client: Client | None, tasks: list[Task], others: list[Setting], generated: int = 0
) -> dict[Setting, Samples]:
    """The dense setting comes first in the result. Each text is also continued freely, for
    `generated` tokens."""
    results = {setting: Samples() for setting in [Setting("dense"), *others]}
    with tqdm(total=len(tasks) * len(results), unit="run") as progress:
        bench = Bench(model, client, list(results))
        for task in tasks:
            progress.set_description(task.name)
            for setting, probe, stored in bench.each_setting(task.prompt):
                probe.start(setting, audited=not task.retrieves)
                with probe.generating():
                    predictions = _predict(model, task, copy.deepcopy(stored))
                    if setting == Setting("dense"):
                        dense = predictions
                    _grade(task, predictions, dense, probe, results[setting])
                    if generated > 0 and not task.retrieves:
                        probe.start(setting, audited=False)
                        _generate(model, task, stored, generated, probe, results[setting])
                if setting.method == "sample" and not task.retrieves and can_verify(model.config):
                    probe.start(setting, audited=False)
                    _verify(model, task, stored, generated, probe, results[setting])
                progress.update()
    return results


def _predict(model: Any, task: Task, cache: DynamicCache) -> torch.Tensor:
    """The log probabilities for the graded tokens: [tokens, vocabulary].

    Each token selects as if it were stepped alone, so one call takes all of the steps.
    """
    # What stands for the padding comes after all that is graded, and so changes none of it.
    fed = task.continuations[:, :-1].clamp(min=0).to(model.device)
    logits: torch.Tensor = model(fed, **{CACHE_ARGUMENT: cache}).logits
    return logits[task.graded[:, 1:]].float().log_softmax(1).cpu()


def _kl(dense: torch.Tensor, predictions: torch.Tensor) -> float:
    return float((dense.exp() * (dense - predictions)).sum(1).mean())


def _generate(
    model: Any, task: Task, stored: DynamicCache, count: int, probe: Probe, samples: Samples
) -> None:
    """Greedy tokens, which show loops and drift that a text's own tokens would hide."""
    cache, tokens, predictions = copy.deepcopy(stored), [int(task.continuations[0, 0])], []
    for _ in range(count):
        fed = torch.tensor([tokens[-1:]], device=model.device)
        logits = model(fed, **{CACHE_ARGUMENT: cache}).logits[0, 0]
        predictions.append(logits.float().log_softmax(0).cpu())
        tokens.append(int(logits.argmax()))
    probe.start(Setting("dense"), audited=False)
    own = Task(task.name, task.prompt, torch.tensor([tokens]), torch.arange(count + 1)[None] > 0)
    dense = _predict(model, own, copy.deepcopy(stored))
    samples.drift[task.name] = _kl(dense, torch.stack(predictions))
    grams = [tuple(tokens[i : i + 4]) for i in range(max(1, count - 2))]
    samples.repeats[task.name] = 1 - len(set(grams)) / len(grams)


def _verify(
    model: Any, task: Task, stored: DynamicCache, count: int, probe: Probe, samples: Samples
) -> None:
    """Greedy tokens by verified decoding: `count`, or else as many as the text has steps."""
    count = count or min(task.continuations.shape[1] - 1, _MOST_VERIFIED_TOKENS)
    ids = torch.cat([task.prompt, task.continuations[0, :1]])[None].to(model.device)
    options = {"attention_mask": torch.ones_like(ids), CACHE_ARGUMENT: copy.deepcopy(stored)}
    probe.verify, probe.drafted, probe.accepted = DRAFTS, 0, 0
    model.generate(
        ids, do_sample=False, num_beams=1, min_new_tokens=count, max_new_tokens=count, **options
    )
    probe.verify = None
    if probe.drafted:
        samples.accepted[task.name] = probe.accepted / probe.drafted


def _grade(
    task: Task, predictions: torch.Tensor, dense: torch.Tensor, probe: Probe, samples: Samples
) -> None:
    truth = task.continuations[task.graded]
    nll = -predictions.gather(1, truth[:, None])[:, 0]
    if task.retrieves:
        digits = task.graded.sum(1).tolist()
        getattr(samples, f"{task.name}_nll").extend(float(x.sum()) for x in nll.split(digits))
        right = predictions.argmax(1) == truth
        getattr(samples, f"{task.name}_found").extend(bool(x.all()) for x in right.split(digits))
        return

    samples.log_perplexity[task.name] = float(nll.mean())
    samples.kl[task.name] = _kl(dense, predictions)
    samples.agreement[task.name] = float((predictions.argmax(1) == dense.argmax(1)).float().mean())
    samples.read[task.name] = probe.bytes_read / probe.dense_bytes
    if probe.masses:
        estimated, kept = torch.cat(probe.masses, 1)
        samples.kept_mass[task.name] = float(kept.mean())
        samples.estimated_mass[task.name] = float(estimated.mean())
        samples.mass_error[task.name] = float((estimated - kept).abs().mean())
