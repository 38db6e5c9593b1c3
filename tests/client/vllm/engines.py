"""A model in both vLLM and transformers, and ways to hold one against the other."""

import contextlib
from typing import NamedTuple

import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

import winnow
from tiny_types import VOCABULARY, tiny_of_type

ON_GPU = torch.cuda.is_available()
# By default, vLLM does not start unless nearly all of the GPU's memory is free.
GPU_SHARE = {"gpu_memory_utilization": 0.1} if ON_GPU else {}
ON_THIS_DEVICE = GPU_SHARE or {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
SMALL_BUDGET = {"budget": 128}
_CHANGES = {
    "mistral": {"sliding_window": 100},
    "gemma2": {"sliding_window": 100, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "llama4_text": {"attention_chunk_size": 128, "interleave_moe_layer_step": 9, "moe_layers": []},
    "lfm2": {"conv_dim": 64, "block_dim": 64, "block_auto_adjust_ff_dim": False},
    "deepseek_v3": {"first_k_dense_replace": 4, "qk_rope_head_dim": 16},
}


def tiny_model(model_type):
    return tiny_of_type(model_type, eos_token_id=None, **_CHANGES.get(model_type, {}))


def start_server(**flags):
    return winnow.LocalServer(**{"memory": "512MiB", "workspace": "32MiB"} | flags)


def random_prompts(*lengths):
    seeded = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (n,), generator=seeded).tolist() for n in lengths]


def parameters(tokens=8, **sampling):
    sampling = {"temperature": 0, "logprobs": 5, "ignore_eos": True} | sampling
    return vllm.SamplingParams(max_tokens=tokens, detokenize=False, **sampling)


def generate(llm, prompts, **options):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, parameters(**options), use_tqdm=False)


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


class Model(NamedTuple):
    reference: torch.nn.Module
    path: str
    on_server: bool = False  # Each engine then gets a server of its own.

    @staticmethod
    def saved(reference, folder):
        reference.save_pretrained(folder)
        return Model(reference, str(folder))

    @contextlib.contextmanager
    def engine(self, settings=None, **options):
        with contextlib.ExitStack() as stack:
            if self.on_server:
                server = stack.enter_context(start_server())
                settings = {"server": server.address} | (settings or {})
            yield stack.enter_context(self._engine(settings, options))

    @contextlib.contextmanager
    def _engine(self, settings, options):
        defaults = {
            "attention_backend": "CUSTOM",
            "additional_config": {} if settings is None else {"winnow": settings},
            "dtype": "float32",
            "max_model_len": 1024,
            "max_num_seqs": 8,
            "kv_cache_memory_bytes": 32 << 20,
            "skip_tokenizer_init": True,
            "disable_log_stats": False,
        }
        with contextlib.ExitStack() as stack:
            stack.callback(cleanup_dist_env_and_memory)
            llm = vllm.LLM(self.path, **defaults | ON_THIS_DEVICE | options)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm

    @torch.no_grad()
    def dense_logprobs(self, prompt, tokens):
        """[tokens, vocabulary]: those from which each of the tokens should have been chosen."""
        logits = self.reference(torch.tensor([[*prompt, *tokens]]), use_cache=False).logits
        return logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    def errors(self, results):
        """[completions, tokens]: the most by which a reported log-probability is off."""
        return torch.tensor(
            [
                [
                    max(abs(given.logprob - dense[token].item()) for token, given in step.items())
                    for step, dense in zip(
                        one.logprobs,
                        self.dense_logprobs(result.prompt_token_ids, one.token_ids),
                        strict=True,
                    )
                ]
                for result in results
                for one in result.outputs
            ]
        )

    def check_greedy(self, results):
        for result in results:
            tokens = list(result.outputs[0].token_ids)
            assert tokens == self.dense_logprobs(result.prompt_token_ids, tokens).argmax(1).tolist()
        assert self.errors(results).max() < 1e-3
