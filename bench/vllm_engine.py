"""Times vLLM on Winnow and on another back end. docs/performance.md has the method."""

import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer
import vllm

import report
from generate import llama_8b_config
from report import Row
from workload import DRAFTS, K, describe_shape

TOKENS = 256
SHAPES = [(1, 2 * K), (1, 128 * K), (4, 128 * K), (16, 32 * K)]
REAL_MODEL, REAL_BATCH, REAL_CONTEXT = "ibm-granite/granite-4.0-350m", 32, 32 * K - TOKENS

Prompts = list[list[int]]


class Times(NamedTuple):
    """In seconds, by vLLM's own clock."""

    first_token: float
    per_token: float


@contextlib.contextmanager
def engine(model: str, **options: Any) -> Iterator[Any]:
    llm = vllm.LLM(model, disable_log_stats=False, enable_prefix_caching=True, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def measure(llm: Any, prompts: Prompts) -> Times:
    """Each prompt is first read alone. They are then all cached, and so decode in one batch."""

    def generate(batch: Prompts, tokens: int) -> list[Any]:
        sampling = vllm.SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in batch]
        return list(llm.generate(requests, sampling, use_tqdm=False))

    llm.reset_prefix_cache()
    waits = [generate([prompt], 1)[0].metrics.first_token_latency for prompt in prompts]
    results = generate(prompts, TOKENS)
    if any(one.num_cached_tokens < len(one.prompt_token_ids) - K for one in results):
        raise SystemExit("The prompts do not fit in the KV cache together.")
    span = max(one.metrics.last_token_ts - one.metrics.first_token_ts for one in results)
    return Times(statistics.median(waits), span / (TOKENS - 1))


def draft_counts(llm: Any) -> torch.Tensor:
    """Those accepted so far, and all."""
    names = [f"vllm:spec_decode_num_{kind}_tokens" for kind in ("accepted", "draft")]
    metrics = llm.get_metrics()
    return torch.tensor([sum(one.value for one in metrics if one.name == name) for name in names])


def random_weights(peer: str | None, whole_model: Path) -> Iterator[Row]:
    """Llama 3.1 8B's shape, with dummy weights"""
    config = llama_8b_config()
    batches = [torch.randint(config.vocab_size, shape).tolist() for shape in SHAPES]
    times, capacities = [], []
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for backend in (peer, "CUSTOM"):
            options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 16}
            longest = max(context for _, context in SHAPES) + TOKENS
            with engine(folder, attention_backend=backend, max_model_len=longest, **options) as llm:
                measure(llm, batches[0])  # The first requests compile kernels.
                times.append([measure(llm, prompts) for prompts in batches])
                cache = llm.llm_engine.vllm_config.cache_config
                capacities.append(cache.num_gpu_blocks * cache.block_size)

    plain = json.loads(whole_model.read_text()).get("model", []) if whole_model.exists() else []
    cudnn = {row["batch × context"]: row["cuDNN"] for row in plain}
    for shape, theirs, ours in zip(SHAPES, *times, strict=True):
        yield {
            "batch × context": (name := describe_shape(*shape)),
            "`bench model`, cuDNN": cudnn.get(name),
            peer or "vLLM's default": theirs.per_token,
            "Winnow": ours.per_token,
            "speed-up": theirs.per_token / ours.per_token,
            "first token, peer": theirs.first_token,
            "first token, Winnow": ours.first_token,
            "KV capacity": f"{capacities[1] / capacities[0]:.1%}",
        }


def real_weights(peer: str | None, texts: list[Path]) -> Iterator[Row]:
    """Granite on different texts, sampled and verified"""
    sampled: dict[str, Any] = {"attention_backend": "CUSTOM"}
    speculation = {"method": "winnow", "num_speculative_tokens": DRAFTS}
    verified = sampled | {"speculative_config": speculation}
    ways: dict[str, dict[str, Any]] = {
        peer or "vLLM's default": {"attention_backend": peer},
        "sampled": sampled,
        "verified": verified,
        "verified, budget 1,024": verified | {"additional_config": {"winnow": {"budget": K}}},
    }
    words = "\n\n".join(path.read_text(encoding="utf-8") for path in texts)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode(words))
    if len(ids) < (needed := REAL_BATCH * REAL_CONTEXT):
        raise SystemExit(f"--text has {len(ids):,} tokens, and must have {needed:,}.")
    prompts = ids[:needed].view(REAL_BATCH, -1).tolist()
    dense = None
    for name, options in ways.items():
        with engine(REAL_MODEL, max_num_seqs=REAL_BATCH, **options) as llm:
            measure(llm, prompts[:1])
            before = draft_counts(llm)
            seconds = measure(llm, prompts).per_token
            accepted, drafted = (draft_counts(llm) - before).tolist()
        dense = dense or seconds
        yield {
            "attention": name,
            "tokens/s": REAL_BATCH / seconds,
            "speed-up": dense / seconds,
            "drafts accepted": f"{accepted / drafted:.1%}" if drafted else "",
        }


def main(
    peer: Annotated[
        str | None, typer.Option(help="One of vLLM's back ends. The default is its own choice.")
    ] = None,
    text: Annotated[
        list[Path] | None,
        typer.Option(exists=True, help="Also run Granite on these, a million tokens in all."),
    ] = None,
    only: report.Only = None,
    output: report.Output = Path("benchmarks"),
) -> None:
    """Time vLLM's tokens. It needs 100 GB on the GPU."""
    cases = {"random": partial(random_weights, peer, output / "model.json")}
    if text:
        cases["real"] = partial(real_weights, peer, text)
    chosen = report.choose(only, list(cases))
    report.run({name: cases[name] for name in chosen}, output / "vllm", unit="ms")


if __name__ == "__main__":
    typer.run(main)
