"""Caches are extended, forked, cropped and reordered at random, and must stay right."""

import copy
import random

import pytest
import torch

import winnow
from winnow.transformers import attach

TRANSPORTS = ["lane"]
ROLLBACK = 70


@pytest.mark.parametrize("architecture", ["gemma2", "llama4_text", "gemma3n_text", "deepseek_v3"])
def test_against_stock_attention(maybe_client, make_model, prompts, architecture):
    model, stock, chance = make_model(architecture), make_model(architecture), random.Random(0)

    def extend(cache, ids, floor):
        more = prompts(*[chance.choice([1, 1, 3, 64, 90])] * len(ids))["input_ids"]
        ids = torch.cat([ids, more], 1)
        actual = model(more, past_key_values=cache).logits[:, -1]
        torch.testing.assert_close(actual, stock(ids).logits[:, -1], atol=2e-3, rtol=1e-3)
        return cache, ids, max(floor, ids.shape[1] - ROLLBACK)

    def crop(cache, ids, floor):
        length = chance.randint(floor, ids.shape[1])
        cache.crop(length - ids.shape[1])
        return cache, ids[:, :length], floor

    def reorder(cache, ids, floor):
        rows = torch.tensor(chance.choices(range(len(ids)), k=chance.randint(1, 3)))
        cache.batch_select_indices(rows)
        return cache, ids[rows], floor

    with attach(model, maybe_client, winnow.DENSE, rollback=ROLLBACK):
        first = prompts(60, 60)["input_ids"]
        states = [(model(first).past_key_values, first, 1)]
        for _ in range(60):
            state = states.pop(chance.randrange(len(states)))
            if chance.random() < 0.3:
                states = [*states[-2:], copy.deepcopy(state)]
            states.append(chance.choice([extend, extend, crop, reorder])(*state))
