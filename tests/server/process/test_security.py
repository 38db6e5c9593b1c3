"""Tokens, tenants and TLS."""

import urllib.request

import grpc
import numpy as np
import pytest

import winnow
from harness import ADS, BOOKS, OPS, Rig, eventually, probe, read_metrics
from stubs import Code, assert_refused

SPEC = {"layers": 1, "kv_heads": 1, "head_dim": 8, "dtype": "float32"}


def test_every_call_needs_a_token(start, tokens, pb):
    server = start(tokens=tokens)
    with grpc.insecure_channel(server.address) as channel:
        services = [value for name, value in vars(pb).items() if name.endswith("ServiceStub")]
        calls = {name: call for stub in services for name, call in vars(stub(channel)).items()}
        session = calls.pop("Session")
        assert len(calls) > 40
        for name, call in calls.items():
            request = getattr(pb, f"{name}Request")()
            assert_refused(call, request, Code.UNAUTHENTICATED, "needs a bearer token")
        assert_refused(next, session(iter([])), Code.UNAUTHENTICATED, "needs a bearer token")
        metadata = [("authorization", f"bearer {ADS}")]
        assert calls["GetStatus"](pb.GetStatusRequest(), metadata=metadata).device == "cpu"
    assert read_metrics(server)['requests_total{code="UNAUTHENTICATED",method="Step"}'] == 1


@pytest.mark.parametrize("token", [None, "a" * 15, "a" * 17, "c" * 16])
def test_a_wrong_token_is_refused(start, tokens, token, shared_memory):
    with pytest.raises(winnow.UnauthenticatedError):
        winnow.connect(start(tokens=tokens).address, token=token, shared_memory=shared_memory)


def test_a_token_must_fit_in_a_header():
    with pytest.raises(winnow.InvalidArgumentError, match="one word of printable ASCII"):
        winnow.connect(token="two\nlines")


def test_tenants_see_only_their_own(start, tokens, shared_memory):
    server = start(tokens=tokens, audit_rate=1)
    ads, books, ops = (
        winnow.connect(server.address, token=f"{token}\r\n", shared_memory=shared_memory)
        for token in (ADS, BOOKS, OPS)
    )
    rig = Rig(ads)
    sequence = rig.sequence(3000)
    matrix = ads.ops.block_sparse.random((32, 32), 16, 2)
    tensor = ads.ops.store(np.ones(4, "float32"))

    for other in (books, ops):
        assert other.caches() == []
        with pytest.raises(winnow.NotFoundError):
            other.open_cache(rig.cache.name)
        other.delete_cache(rig.cache.name, force=True)
        theirs = other.cache(rig.cache.name, **SPEC)
        with pytest.raises(winnow.SequenceLostError):
            theirs.sequence(sequence.handle)
        # These present the handle with the other's token.
        with pytest.raises(winnow.SequenceLostError):
            theirs.attend(sequence, 0, np.ones((1, 1, 8), "float32"))
        with pytest.raises(winnow.SequenceLostError):
            theirs.fork([sequence])
        theirs.release([sequence])
        with pytest.raises(winnow.NotFoundError):
            other.ops.softmax(tensor)
        with pytest.raises(winnow.NotFoundError):
            other.ops.block_sparse.adopt(matrix.handle)
    rig.step([sequence])
    eventually(lambda: read_metrics(server)["audit_output_error_count"] == 1)

    seen = [
        (s.caches, s.sequences, s.pages_in_use > 0) for s in (c.status() for c in (ads, books, ops))
    ]
    assert seen == [(1, 1, True), (1, 0, False), (3, 1, True)]
    for admin_call in (books.sequences, books.drain, lambda: books.evict(tenant="ads")):
        with pytest.raises(winnow.PermissionDeniedError, match="needs an admin's token"):
            admin_call()
    (listed,) = ops.sequences()
    assert (listed.tenant, listed.tokens) == ("ads", 3001)

    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as page:
        public = page.read().decode() + server.log() + repr(listed)
    for secret in (ADS, BOOKS, OPS, sequence.handle[17:], matrix.handle[17:], rig.cache.name):
        assert (secret in public) == (secret == rig.cache.name)
    assert rig.cache.name not in public.removesuffix(repr(listed))


def test_an_idempotency_key_is_its_tenants_own(start, tokens, pb):
    server = start(tokens=tokens)
    handles = set()
    with grpc.insecure_channel(server.address) as channel:
        for token in (ADS, BOOKS):
            winnow.connect(server.address, token=token).cache("c", **SPEC)
            reply = pb.CacheServiceStub(channel).CreateSequences(
                pb.CreateSequencesRequest(cache="c", count=1, idempotency_key=b"same"),
                metadata=[("authorization", f"Bearer {token}")],
            )
            handles.add(reply.sequences[0].handle)
    assert len(handles) == 2


def refused(address, **options):
    try:
        winnow.connect(address, retry_for=0, **options).close()
    except winnow.UnavailableError:
        return True
    return False


def test_tls(start, pem, tokens, shared_memory):
    address = start(
        tls_certificate=pem / "server.crt", tls_key=pem / "server.key", tokens=tokens
    ).address
    for name in (None, "winnow.test"):
        tls = winnow.Tls(pem / "ca.crt", server_name=name)
        rig = Rig(winnow.connect(address, tls=tls, token=ADS, shared_memory=shared_memory))
        rig.step([rig.sequence(100)])
    for tls in (
        False,
        True,
        winnow.Tls(pem / "stranger.crt"),
        winnow.Tls(pem / "ca.crt", server_name="other.test"),
    ):
        assert refused(address, token=ADS, tls=tls)


def test_mutual_tls_leaves_the_probes_open(start, pem, command):
    server = start(
        tls_certificate=pem / "server.crt", tls_key=pem / "server.key", tls_client_ca=pem / "ca.crt"
    )
    ca, certificate, key = pem / "ca.crt", pem / "client.crt", pem / "client.key"
    rig = Rig(winnow.connect(server.address, tls=winnow.Tls(ca, certificate, key)))
    rig.step([rig.sequence(100)])
    assert refused(server.address, tls=winnow.Tls(ca))
    assert refused(server.address, tls=winnow.Tls(ca, pem / "stranger.crt", pem / "stranger.key"))
    assert refused(server.address, tls=winnow.Tls(ca, certificate, pem / "stranger.key"))
    with pytest.raises(winnow.InvalidArgumentError, match="both a certificate and a key"):
        winnow.connect(server.address, tls=winnow.Tls(ca, certificate))
    assert [probe(server, path) for path in ("livez", "readyz", "metrics", "")] == [
        200,
        200,
        404,
        404,
    ]
    options = [f"--tls-ca={ca}", f"--tls-certificate={certificate}", f"--tls-key={key}"]
    assert "serving" in command("status", f"--server={server.address}", *options).stdout


def test_a_key_that_does_not_fit_stops_the_server(start, pem):
    with pytest.raises(winnow.UnavailableError, match="a key that fits the certificate"):
        start(tls_certificate=pem / "server.crt", tls_key=pem / "client.key")


def test_changed_tokens_are_taken_up(start, tokens, shared_memory):
    server = start(tokens=tokens)
    ads, books = (
        Rig(winnow.connect(server.address, token=token, shared_memory=shared_memory))
        for token in (ADS, BOOKS)
    )
    sequences = ads.sequence(100), books.sequence(100)
    tokens.write_text("half a line")
    eventually(lambda: "keeping the earlier tokens" in server.log())
    ads.step(sequences[:1])

    many = "".join(f"{number:016} tenant-{number}\n" for number in range(30_000))
    tokens.write_text(f"{many}{'n' * 16} ads\n{BOOKS} books\n")
    eventually(lambda: "took up the changed tokens" in server.log())
    books.step(sequences[1:])
    with pytest.raises(winnow.UnauthenticatedError):
        sequences[0].length()
    renamed = winnow.connect(server.address, token="n" * 16).open_cache(ads.cache.name)
    assert renamed.sequence(sequences[0].handle).length() == 101


def test_changed_certificates_are_taken_up(start, pem, tmp_path):
    def install(name):
        for suffix in ("crt", "key"):
            (tmp_path / f"tls.{suffix}").write_bytes((pem / f"{name}.{suffix}").read_bytes())

    install("stranger")
    server = start(tls_certificate=tmp_path / "tls.crt", tls_key=tmp_path / "tls.key")
    old = winnow.Tls(pem / "stranger.crt", server_name="stranger")
    rig = Rig(winnow.connect(server.address, tls=old))
    sequence = rig.sequence(100)
    assert refused(server.address, tls=winnow.Tls(pem / "ca.crt"))
    install("server")
    eventually(lambda: refused(server.address, tls=old))
    assert winnow.connect(server.address, tls=winnow.Tls(pem / "ca.crt")).status().sequences == 1
    rig.step([sequence])
