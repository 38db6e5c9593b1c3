"""The speculative method "winnow", as every process of vLLM needs to know it."""

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class WinnowSpeculation(SpeculatorConfig):
    speculator_class = "winnow.vllm.speculator.WinnowSpeculator"
    one_token_draft_decodes = True

    @property
    def num_lookahead_tokens(self) -> int:
        """Drafts are written to the model's own pages."""
        return int(self.num_speculative_tokens)


def is_verified(config: VllmConfig) -> bool:
    speculation = config.speculative_config
    return bool(speculation and isinstance(speculation.speculator_config, WinnowSpeculation))
