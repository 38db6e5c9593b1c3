"""A cache is saved, and loaded by another attachment."""

import copy
import itertools
import zipfile

import pytest
import torch

import winnow
from harness import ROOT
from winnow.transformers import attach

TRANSPORTS = ["lane"]
FIXTURES = ROOT / "tests/fixtures"


def continuation(model, inputs, cache=None):
    """The logits of the last five tokens."""
    ids, mask = inputs.values()
    ids = ids if cache is None else ids[:, -5:]
    return model(ids, attention_mask=mask, past_key_values=cache).logits[:, -5:]


def document(model, inputs):
    """The cache of all but those."""
    return model(**{name: x[:, :-5] for name, x in inputs.items()}).past_key_values


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_it_goes_between_the_process_and_a_server(client, model, prompts, tmp_path):
    inputs = prompts(413, 77, 5)
    expected = continuation(model, inputs)
    for writer, reader in itertools.product([None, client], repeat=2):
        with attach(model, writer) as attached:
            attached.save(cache := document(model, inputs), tmp_path / "text")
            assert_close(continuation(model, inputs, cache), expected)
        with attach(model, reader, block_size=32) as attached:
            cache = attached.load(tmp_path / "text")
            for _ in range(2):
                assert_close(continuation(model, inputs, copy.deepcopy(cache)), expected)


def test_it_goes_between_fp8_and_other_dtypes(maybe_client, make_model, prompts, tmp_path):
    model, inputs = make_model("llama", head_dim=20, initializer_range=0.05), prompts(200)
    with attach(model, maybe_client, fp8=True) as attached:
        attached.save(cache := document(model, inputs), tmp_path / "text")
        expected = continuation(model, inputs, cache)
    with attach(model.bfloat16(), maybe_client) as attached:
        actual = continuation(model, inputs, attached.load(tmp_path / "text"))
    assert (actual.float() - expected).norm() < 0.03 * expected.norm()


def test_another_models_is_refused(client, make_model, prompts, tmp_path):
    model, tuned = make_model("mistral"), make_model("mistral")
    tuned.model.embed_tokens.weight[50, 3] += 0.1
    with attach(model) as attached:
        attached.save(document(model, prompts(30)), tmp_path / "text")
    for other, field in [
        (make_model("llama"), "model_type"),
        (tuned, "weights"),
        (
            make_model("mistral", rope_parameters={"rope_type": "default", "rope_theta": 5.0}),
            "rope_parameters",
        ),
        (make_model("mistral", sliding_window=100), "windows_and_chunks"),
    ]:
        refused = pytest.raises(winnow.InvalidArgumentError, match=f"another model.*its {field} is")
        with attach(other, client) as attached, refused:
            attached.load(tmp_path / "text")


def test_a_damaged_file_is_refused_and_leaves_nothing(client, make_model, prompts, tmp_path):
    model, path = make_model("llama"), tmp_path / "text"
    with attach(model, client) as attached:
        attached.save(document(model, prompts(100)), path)
        whole = path.read_bytes()
        flipped = whole[:-5000] + bytes([whole[-5000] ^ 1]) + whole[-4999:]
        for damaged in (b"", b"some text", whole[:-100], flipped):
            path.write_bytes(damaged)
            with pytest.raises(winnow.InvalidArgumentError, match="is damaged"):
                attached.load(path)
            assert client.status().sequences == 0
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("document.json", '{"version": 2}')
        with pytest.raises(winnow.InvalidArgumentError, match="has version 2, and must have 1"):
            attached.load(path)
        with pytest.raises(winnow.NotFoundError, match="missing"):
            attached.load(tmp_path / "missing")


def test_a_failed_save_keeps_the_earlier_file(make_model, prompts, tmp_path, monkeypatch):
    model = make_model("llama")
    (tmp_path / "text").write_text("earlier")
    with attach(model) as attached:
        cache = document(model, prompts(100))
        monkeypatch.setattr("safetensors.torch.save", None)
        with pytest.raises(TypeError):
            attached.save(cache, tmp_path / "text")
    assert [(one.name, one.read_text()) for one in tmp_path.iterdir()] == [("text", "earlier")]


def steady(model):
    """Gives it weights that depend on no random generator, nor on their order."""
    for name, parameter in model.named_parameters():
        steps = torch.arange(parameter.numel()).view(parameter.shape)
        parameter.copy_((steps * steps + sum(name.encode()) * steps) % 31 - 15).div_(64)
    return model


@pytest.mark.parametrize("architecture", ["gemma2", "deepseek_v3", "lfm2"])
def test_version_1_loads(maybe_client, make_model, device, architecture):
    model = steady(make_model(architecture, num_hidden_layers=4))
    ids = torch.arange(2, 66, device=device).view(2, 32)
    inputs = {"input_ids": ids, "attention_mask": (ids > 10).long()}
    expected = continuation(model, inputs)
    with attach(model, maybe_client) as attached:
        cache = attached.load(FIXTURES / f"document_v1_{architecture}.winnow")
        assert_close(continuation(model, inputs, cache), expected)
