"""What would run wrong, and that vLLM does not ask a back end about."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention

from winnow.errors import InvalidArgumentError
from winnow.vllm.layout import PAGE_TOKENS

WITH_SERVER = "Winnow with a server"

# Other kinds of layer may read or write the cache themselves.
_LAYERS = (Attention, ChunkedLocalAttention, MLAAttention)

# These copy whole heads of whole pages, and never look inside.
_CONNECTORS = (
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
)


def refuse(features: dict[str, Any], subject: str = "Winnow") -> None:
    """Raises an error that names each feature that is in use."""
    if used := [name for name, in_use in features.items() if in_use]:
        raise InvalidArgumentError(f"{subject} does not support {' or '.join(used)}")


def check_engine(config: VllmConfig, has_server: bool = False) -> None:
    parallel = config.parallel_config
    refuse(
        {
            # Finding the channel scales takes the whole model.
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "dual batch overlap": parallel.use_ubatching,
        }
    )
    if has_server:
        # All of these use vLLM's own cache.
        refuse(
            {
                "KV connectors": config.kv_transfer_config
                and config.kv_transfer_config.kv_connector,
                "a recurrent state": config.model_config.is_hybrid,
            },
            WITH_SERVER,
        )
    elif (transfer := config.kv_transfer_config) and transfer.kv_connector:
        _check_connector(vars(transfer), config)


def check_layer(layer: Any) -> None:
    refuse({f"{type(layer).__name__}, in {layer.layer_name}": type(layer) not in _LAYERS})


def _check_connector(transfer: dict[str, Any], config: VllmConfig) -> None:
    name = transfer["kv_connector"]
    if name == "MultiConnector":
        for inner in transfer["kv_connector_extra_config"]["connectors"]:
            _check_connector(inner, config)
    elif name == "ExampleConnector":
        cache = config.cache_config
        other_size = cache.user_specified_block_size and cache.block_size != PAGE_TOKENS
        refuse(
            {
                f"{name} with MLA": config.model_config.use_mla,
                f"{name} with a block size other than {PAGE_TOKENS}": other_size,
            }
        )
    else:
        refuse(
            {
                f"{name}, which may copy a part of a page": name not in _CONNECTORS,
                "enable_permute_local_kv": transfer.get("enable_permute_local_kv"),
            }
        )
