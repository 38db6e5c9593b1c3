"""Generation on three servers, one of which leaves."""

import pytest
import torch

import winnow
from harness import eventually
from winnow.transformers import attach


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_draining_a_node_changes_no_token(make_model, prompts, start_server, architecture):
    model, inputs = make_model(architecture), prompts(300, 170, 260, 41, 220)
    servers = {
        server.address: server for server in (start_server(memory="64MiB") for _ in range(3))
    }
    leaving = next(iter(servers))
    moved = []

    def between_tokens(ids, scores):
        if ids.shape[1] == 305:
            servers[leaving].process.terminate()
            eventually(lambda: client.nodes()[0].status.draining)
        moved.extend(one.move(client) for one in attached.sequences if one.draining)
        return scores

    def generate(**options):
        return model.generate(**inputs, max_new_tokens=24, **options)

    selection = winnow.Selection(budget=128)
    with winnow.connect(leaving) as client, attach(model, client, selection):
        expected = generate()
    with winnow.connect(list(servers)) as client, attach(model, client, selection) as attached:
        actual = generate(logits_processor=[between_tokens])
        assert servers[leaving].process.wait(30) == 0
    assert model.dtype == torch.float32
    assert moved
    assert actual.tolist() == expected.tolist()
