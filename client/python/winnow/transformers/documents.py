"""A model's cache as a file. docs/transformers.md describes the format."""

import json
import os
import zipfile
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from winnow import _native
from winnow.errors import InvalidArgumentError, NotFoundError
from winnow.transformers.history import History
from winnow.transformers.layout import KeysAndValues, Layer

VERSION = 1
_HEADER = "document.json"
# Weights at a time, which bounds the memory for their sums.
_WEIGHTS = 2**24


def identify(decoder: PreTrainedModel, history: History) -> dict[str, Any]:
    """What tells a model from others. It is the same on any device, and in float32 or bfloat16."""
    sums = [0, 0]
    for parameter in decoder.parameters():
        for part in () if parameter.is_meta else parameter.detach().flatten().split(_WEIGHTS):
            bits = part.bfloat16().view(torch.int16).long()
            sums = [sums[0] + int(bits.sum()), sums[1] + int(bits.square_().sum())]
    identity = {
        "model_type": decoder.config.model_type,
        "weights": f"{sums[0] % 2**64:016x}{sums[1] % 2**64:016x}",
        "rope_parameters": getattr(decoder.config, "rope_parameters", None),
        "windows_and_chunks": [layer.kind.reach for layer in history.layout.layers],
    }
    return dict(json.loads(json.dumps(identity)))


def save(
    path: str | os.PathLike[str], cache: Any, history: History, decoder: PreTrainedModel
) -> None:
    history.settle()
    header = {"version": VERSION, "name": decoder.name_or_path, "model": identify(decoder, history)}

    def write(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as archive:

            def put(name: str, tensors: dict[str, Tensor]) -> None:
                own = {key: x.to("cpu", copy=True).contiguous() for key, x in tensors.items()}
                archive.writestr(f"{name}.safetensors", safetensors.torch.save(own))

            archive.writestr(_HEADER, json.dumps(header, indent=2))
            put("mask", {"real": history.real})
            for layer in history.layout.layers:
                if not layer.borrows:
                    put(f"attention.{layer.source}", _attention_of(history, layer))
            for index, one in enumerate(cache.layers):
                if isinstance(one, LinearAttentionLayer):
                    put(f"state.{index}", _states_of(one))

    _native.write_atomically(os.fspath(path), write)


def load(
    path: str | os.PathLike[str], cache: Any, history: History, decoder: PreTrainedModel
) -> None:
    """Fills an empty cache and its history."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check(json.loads(archive.read(_HEADER)), identify(decoder, history), path)

            def get(name: str) -> dict[str, Tensor]:
                return safetensors.torch.load(archive.read(f"{name}.safetensors"))

            real = get("mask")["real"]
            if real.numel() > 0:
                history.fill(
                    real, lambda layer: _rows(get(f"attention.{layer.source}"), layer, len(real))
                )
            for index, one in enumerate(cache.layers):
                if isinstance(one, LinearAttentionLayer):
                    _restore_states(one, get(f"state.{index}"), real.shape[1], decoder)
    except FileNotFoundError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, KeyError, zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise InvalidArgumentError(f"{path} is damaged, or no saved document: {error}") from None


def _check(header: dict[str, Any], own: dict[str, Any], path: object) -> None:
    if header["version"] != VERSION:
        raise InvalidArgumentError(
            f"{path} has version {header['version']!r}, and must have {VERSION}"
        )
    for field, value in own.items():
        if (saved := header["model"][field]) != value:
            raise InvalidArgumentError(
                f"{path} is for another model, {header['name']!r}: "
                f"its {field} is {saved!r}, and this model's {value!r}"
            )


def _attention_of(history: History, layer: Layer) -> dict[str, Tensor]:
    tensors = {}
    for row, length in enumerate(history.lengths):
        if seen := history.shelves[layer.kind].read(row, layer.number, length):
            tensors[f"keys.{row}"] = seen[0][..., : layer.head_dim]
            if seen[1] is not None:
                tensors[f"values.{row}"] = seen[1][..., : layer.value_dim]
    return tensors


def _rows(tensors: dict[str, Tensor], layer: Layer, rows: int) -> list[KeysAndValues]:
    kind = layer.kind
    no_keys, no_values = (
        torch.empty(0, kind.kv_heads, dim) for dim in (layer.head_dim, layer.value_dim)
    )
    return [
        (
            tensors.get(f"keys.{row}", no_keys),
            None if kind.value_in_key else tensors.get(f"values.{row}", no_values),
        )
        for row in range(rows)
    ]


def _states_of(layer: Any) -> dict[str, Tensor]:
    conv = {
        f"conv.{i}": x[..., -layer.conv_kernel_size[i] :]
        for i, x in layer.conv_states.items()
        if x is not None
    }
    return conv | {f"recurrent.{i}": x for i, x in layer.recurrent_states.items() if x is not None}


def _restore_states(
    layer: Any, tensors: dict[str, Tensor], columns: int, decoder: PreTrainedModel
) -> None:
    for name, state in tensors.items():
        family, index = name.split(".")
        if family == "conv":
            layer.update_conv_state(state.to(decoder.device, decoder.dtype), int(index))
        else:
            layer.update_recurrent_state(state.to(decoder.device), int(index))
    if hasattr(layer, "cumulative_length_linear"):  # Older versions of transformers keep no count.
        layer.cumulative_length_linear.fill_(columns)
