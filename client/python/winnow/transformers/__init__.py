"""Runs a Hugging Face model with its KV cache in Winnow. Start with `attach`."""

from winnow.transformers.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
