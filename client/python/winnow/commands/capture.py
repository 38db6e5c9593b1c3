"""`winnow capture`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from winnow.commands.shared import DEFAULT_MODEL, Model, Text, read_text
from winnow.errors import InvalidArgumentError


def capture(
    output: Annotated[Path, typer.Argument(dir_okay=False, help="The safetensors file to write.")],
    model: Model = DEFAULT_MODEL,
    text: Text = None,
    tokens: Annotated[
        int, typer.Option(min=1, help="How many of the text's tokens to run.")
    ] = 8192,
    queries: Annotated[
        int | None, typer.Option(min=1, help="Keep q and the output of only this many last tokens.")
    ] = None,
    layer: Annotated[
        list[int] | None, typer.Option(min=0, help="Keep only this layer. May be repeated.")
    ] = None,
) -> None:
    """Record a model's attention on a text, in float32.

    Layer N gives N.q and N.k (after RoPE), N.v and N.output, each [tokens, heads, dim].
    """
    import safetensors.torch
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(model)(
        read_text(text), verbose=False
    ).input_ids
    if len(ids) < tokens:
        raise InvalidArgumentError(f"--tokens is {tokens}, and the text has only {len(ids)}")
    tensors = {}

    def record(module: Any, q: Any, k: Any, v: Any, *arguments: Any, **options: Any) -> Any:
        result = transformers.AttentionInterface()["sdpa"](module, q, k, v, *arguments, **options)
        if not layer or module.layer_idx in layer:
            q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
            last = slice(-(queries or tokens), None)
            for name, x in {"q": q[last], "k": k, "v": v, "output": result[0][0, last]}.items():
                tensors[f"{module.layer_idx}.{name}"] = x.clone(
                    memory_format=torch.contiguous_format
                )
        return result

    transformers.AttentionInterface.register("winnow_capture", record)
    transformers.AttentionMaskInterface.register(
        "winnow_capture", transformers.AttentionMaskInterface()["sdpa"]
    )
    network = transformers.AutoModel.from_pretrained(
        model, dtype=torch.float32, attn_implementation="winnow_capture"
    )
    if layer and max(layer) >= (count := network.config.num_hidden_layers):
        raise InvalidArgumentError(f"--layer is {max(layer)}, and must be from 0 to {count - 1}")
    with torch.inference_mode():
        network(torch.tensor([ids[:tokens]]), use_cache=False)
    safetensors.torch.save_file(tensors, output, metadata={"model": model})
    print(f"Wrote {len(tensors) // 4} layers of {tokens:,} tokens to {output}")
