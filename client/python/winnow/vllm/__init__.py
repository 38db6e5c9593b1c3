"""Winnow as an attention back end of vLLM. docs/vllm.md is the manual.

vLLM calls `register` in each of its processes, and imports the other modules only if they are
chosen.
"""


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    # A name of Winnow's own would not reach spawned workers. Another plug-in may have this one.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "winnow.vllm.backend.WinnowBackend")
    register_speculative_method("winnow", "winnow.vllm.speculation.WinnowSpeculation")
