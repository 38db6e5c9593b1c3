"""A real model whose keys have a few large channels selects as well as it does without them."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import winnow
from large_channels import enlarge_key_channels
from winnow.commands.shared import DEFAULT_MODEL, read_text
from winnow.transformers import attach

pytestmark = pytest.mark.model
TRANSPORTS = ["grpc"]
CONTEXT, STEPS = 1536, 32


@torch.no_grad()
def test_channel_scales_undo_large_channels(client):
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ids = tokenizer(read_text(None)[:20_000], return_tensors="pt").input_ids[:, :CONTEXT]
    dense = model(ids, logits_to_keep=STEPS).logits.log_softmax(-1)

    def divergence(**options):
        with attach(model, client, winnow.Selection(budget=256, method="sample"), **options):
            cache = DynamicCache()
            model(ids[:, :-STEPS], past_key_values=cache, logits_to_keep=1)
            steps = [
                model(one, past_key_values=cache).logits for one in ids[:, -STEPS:].split(1, 1)
            ]
        sparse = torch.cat(steps, 1).log_softmax(-1)
        return (dense.exp() * (dense - sparse)).sum(-1).mean().item()

    as_trained = divergence()
    enlarge_key_channels(model, 16)
    assert divergence() < 1.5 * as_trained
    assert divergence(channel_scales=torch.ones(30, 3, 64)) > 5 * as_trained
