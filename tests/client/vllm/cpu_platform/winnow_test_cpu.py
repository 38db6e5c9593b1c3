"""The CUDA wheel has none of vLLM's CPU kernels, so this stands in for the few that are called."""

import torch
import triton.language as tl
from triton.language.extra import libdevice
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def convolve_one_token(x, states, weight, bias, activation, slots, *others):
    """As LFM2's recurrent layers do: x is [rows, dim], and a state has the tokens before it."""
    assert bias is None
    assert activation is None
    tokens = torch.cat([states[slots], x[..., None]], dim=2)
    states[slots] = tokens[..., 1:]
    return (tokens * weight).sum(2)


class WheelOnCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.causal_conv1d_update_cpu_vec = convolve_one_token

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Triton's interpreter has no libdevice."""
        libdevice.log1p = lambda x: tl.log(1 + x)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(0, 0)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU: the chosen back end, unless it refuses."""
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Without the limits of vLLM's own MLA kernels for the CPU."""
        parts = vllm_config.cache_config, vllm_config.scheduler_config
        names = "block_size enable_prefix_caching enable_chunked_prefill max_num_batched_tokens"
        kept = [{n: x for n, x in vars(part).items() if n in names.split()} for part in parts]
        super().check_and_update_config(vllm_config)
        for part, values in zip(parts, kept, strict=True):
            vars(part).update(values)
