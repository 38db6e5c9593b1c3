"""The Helm chart, in a real API server with no nodes, and the compose files."""

import json
import subprocess

import pytest

import winnow
from harness import ROOT, eventually, free_port, probe, running

DEPLOY = ROOT / "deploy"
SECURE = (
    "tokens.secret=t,tls.secret=c,tls.mutual=true,"
    "serviceMonitor.enabled=true,serviceMonitor.labels.team=1"
)
# It stands in for the Prometheus Operator's, and checks no fields.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: servicemonitors.monitoring.coreos.com }
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: { kind: ServiceMonitor, plural: servicemonitors }
  versions:
    - name: v1
      served: true
      storage: true
      schema: { openAPIV3Schema: { type: object, x-kubernetes-preserve-unknown-fields: true } }
"""


def render(name, *arguments):
    command = ["helm", "template", name, DEPLOY / "helm", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, pem):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "users").write_text("password,admin,1,system:masters\n")
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    store = f"""etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
        --listen-peer-urls={peers}"""
    api = f"""kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=users
        --tls-cert-file={pem}/server.crt --tls-private-key-file={pem}/server.key
        --service-account-key-file={pem}/ca.key --service-account-signing-key-file={pem}/ca.key
        --service-account-issuer=test"""
    client = f"""kubectl --kubeconfig=/dev/null --cache-dir={folder} --server=https://127.0.0.1:{port}
        --certificate-authority={pem}/ca.crt --token=password --warnings-as-errors"""

    def run(line, manifests=None, check=True):
        command = f"{client} {line}".split()
        return subprocess.run(
            command, input=manifests, stdout=subprocess.PIPE, text=True, check=check
        ).stdout

    with running(*store.split(), cwd=folder), running(*api.split(), cwd=folder):
        eventually(lambda: run("get --raw /readyz", check=False) == "ok")
        run("label namespace default pod-security.kubernetes.io/warn=restricted")
        run("create -f -", SERVICE_MONITORS)
        run("wait --for=condition=Established crd --all")
        yield run


def install(kubectl, name, *arguments):
    """Returns the objects as the API server has them, by kind."""
    manifests = render(name, *arguments)
    assert manifests.returncode == 0, manifests.stderr
    created = kubectl("apply --validate=strict -o json -f -", manifests.stdout)
    return {item["kind"]: item for item in json.loads(created)["items"]}


def test_a_secure_fleet(kubectl, pem, tmp_path):
    (tmp_path / "values.yaml").write_text(
        "{replicas: 3, flags: {max_stored: 2000000, lane_listen: ''}}"
    )
    objects = install(kubectl, "a", f"--set={SECURE}", f"--values={tmp_path}/values.yaml")
    template = objects["StatefulSet"]["spec"]["template"]
    pod, service = template["spec"], objects["Service"]["spec"]
    (container,) = pod["containers"]
    flags = dict(argument[2:].split("=") for argument in container["args"])
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert service["selector"] == template["metadata"]["labels"]
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == service["selector"]
    watched = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert watched.items() <= objects["Service"]["metadata"]["labels"].items()
    assert objects["ServiceMonitor"]["metadata"]["labels"]["team"] == "1"
    assert pod["terminationGracePeriodSeconds"] > int(flags["drain_timeout"]) == 300
    assert (flags["device"], container["resources"]["limits"]) == (
        "cuda:0",
        {"nvidia.com/gpu": "1"},
    )

    # The container's flags and probes, with its secrets where it mounts them.
    secrets = {"t": tmp_path, "c": pem}
    (tmp_path / "tokens").write_text(f"{'o' * 16} ops admin")
    for volume, mount in zip(pod["volumes"], container["volumeMounts"], strict=True):
        folder = str(secrets[volume["secret"]["secretName"]])
        flags = {
            name: value.replace(mount["mountPath"], folder).replace("/tls.", "/server.")
            for name, value in flags.items()
        }
    paths = [
        container[f"{kind}Probe"]["httpGet"]["path"][1:]
        for kind in ("startup", "liveness", "readiness")
    ]
    with winnow.LocalServer(**flags | {"device": "cpu", "health_listen": "127.0.0.1:0"}) as server:
        assert [probe(server, path) for path in paths] == [200, 200, 200]
        tls = winnow.Tls(pem / "ca.crt", pem / "client.crt", pem / "client.key")
        winnow.connect(server.address, tls=tls, token="o" * 16).drain()
        assert [probe(server, path) for path in paths] == [200, 200, 503]


def test_an_open_one_with_a_long_name(kubectl):
    objects = install(kubectl, "b" * 53, "--set=allowUnauthenticated=true,drainTimeoutSeconds=900")
    assert set(objects) == {"StatefulSet", "Service", "PodDisruptionBudget"}
    assert (
        objects["StatefulSet"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 930
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("replicas=2", "set tokens.secret, tls.mutual or allowUnauthenticated"),
        ("tls.mutual=true", "needs tls.secret"),
        ("tokens.secret=t,flags.drain_timeout=900", "use drainTimeoutSeconds"),
        ("tokens.secret=t,drainTimeoutSeconds=5m", "drainTimeoutSeconds is 5m"),
    ],
)
def test_values_that_would_not_work(values, message):
    assert message in render("c", f"--set={values}").stderr


@pytest.mark.parametrize("gpu", [False, True])
def test_compose(gpu):
    files = ["-f", "compose.yaml", *["-f", "compose.gpu.yaml"] * gpu]
    merged = subprocess.check_output(["docker-compose", *files, "config"], cwd=DEPLOY, text=True)
    assert ("driver: nvidia" in merged) == gpu
