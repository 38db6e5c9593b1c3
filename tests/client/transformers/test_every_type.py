"""Every causal model type gives stock logits, or an error that says what is unsupported."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import winnow
from harness import ROOT
from tiny_types import CAUSAL_TYPES, tiny_of_type
from winnow.transformers import attach
from winnow.transformers.interfaces import CACHE_ARGUMENT

TRANSPORTS = ["lane"]
# A later transformers may bring new types, which may be refused.
SERVED = (Path(__file__).parent / "served_types.txt").read_text().split()
# In older versions, these may not use the attention interface yet.
IS_OLDER = Version(transformers.__version__) < Version("5.27")
MAY_BE_REFUSED = ["codegen", "falcon", "gptj"] if IS_OLDER else []
# A prompt, a second one, and two steps.
CALLS = [(0, 26), (26, 30), (30, 31), (31, 32)]


def run(model, ids, mask, calls, cache=None):
    logits = []
    for start, end in calls:
        output = model(
            ids[:, start:end],
            attention_mask=mask[:, :end],
            use_cache=True,
            **{CACHE_ARGUMENT: cache},
        )
        cache = output[CACHE_ARGUMENT]
        assert cache is not None
        logits.append(output.logits[:, -4:])
    return torch.cat(logits, 1), cache


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_stock_logits_or_a_refusal(maybe_client, make_model, prompts, device, model_type):
    ids, mask = prompts(32, 25).values()
    try:
        model = tiny_of_type(model_type).to(device)
        model(ids)
    except Exception as error:
        pytest.skip(f"it does not run at this size: {error!r}")
    try:
        expected, cache = run(model, ids, mask, CALLS)[0], run(model, ids, mask, CALLS[:1])[1]
    except Exception:
        expected = cache = None  # It has no cache that can be continued, so it must be refused.

    try:
        with attach(model, maybe_client):
            from_the_start, _ = run(model, ids, mask, CALLS)
            from_stock, _ = run(model, ids, mask, CALLS[1:], cache)
    except winnow.InvalidArgumentError as error:
        is_served = model_type in SERVED and model_type not in MAY_BE_REFUSED
        if is_served or not str(error).startswith("Winnow cannot honour"):
            raise
    else:
        for actual, stock in [(from_the_start, expected), (from_stock, expected[:, 4:])]:
            assert (actual - stock).norm() < 1e-4 * stock.norm()


def test_the_manual_counts_the_served_types():
    manual = (ROOT / "docs" / "transformers.md").read_text()
    assert f"serves {len(SERVED)} of" in manual
    refused = re.findall(
        r"`([\w-]+)`", manual.partition("| Refused because")[2].partition("\n\n")[0]
    )
    assert refused
    assert not set(refused) & set(SERVED)
