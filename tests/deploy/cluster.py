"""A real kube-apiserver on etcd, on loopback. It stores and admits objects; nothing runs them."""

import contextlib
import json
import ssl
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import Process, request, run, wait_for
from tests.support.programs import conda_prefix, system_program
from tests.support.servers import HOST, free_port

TOKEN = "test-administrator"
CLUSTER_WIDE = ("Namespace", "CustomResourceDefinition")


@dataclass
class Cluster:
    url: str
    tls: ssl.SSLContext
    kubeconfig: Path

    def call(self, path, method="GET", body=None):
        return request(self.url + path, method, body, TOKEN, self.tls)

    def collection(self, api_version, kind, namespace):
        root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        scope = "" if kind in CLUSTER_WIDE else f"/namespaces/{namespace}"
        return f"{root}{scope}/{plural(kind)}"

    def create(self, manifest, namespace=None):
        """`(status, text)`. An unknown field is an error."""
        path = self.collection(manifest["apiVersion"], manifest["kind"], namespace)
        return self.call(f"{path}?fieldValidation=Strict", "POST", manifest)


def plural(kind):
    return kind.lower().replace("policy", "policie") + "s"


@contextlib.contextmanager
def start_cluster(directory):
    store, peer, port = (
        f"http://{HOST}:{free_port()}",
        f"http://{HOST}:{free_port()}",
        free_port(),
    )
    key, certificate = directory / "server.key", directory / "server.crt"
    run(
        *(system_program("openssl", "openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"),
        *("-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"),
        *("-keyout", key, "-out", certificate),
    )
    (directory / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
    etcd = [
        conda_prefix("etcd") / "bin" / "etcd",
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api_server = [
        conda_prefix("kubernetes") / "bin" / "kube-apiserver",
        f"--etcd-servers={store}",
        f"--bind-address={HOST}",
        f"--advertise-address={HOST}",
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={directory / 'tokens.csv'}",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer=https://{HOST}",
        "--endpoint-reconciler-type=none",
        # No controller is there to make each namespace's default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    cluster = Cluster(
        f"https://{HOST}:{port}",
        ssl.create_default_context(cafile=certificate),
        directory / "kubeconfig",
    )
    server = {"server": cluster.url, "certificate-authority": str(certificate)}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    cluster.kubeconfig.write_text(json.dumps(kubeconfig))
    cluster.kubeconfig.chmod(0o600)
    with Process(etcd, directory / "etcd.log"), Process(api_server, directory / "api.log"):
        wait_for(lambda: cluster.call("/readyz")[0] == 200, "the API server", seconds=120)
        yield cluster
