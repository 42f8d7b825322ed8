"""A real API server, with no nodes, judges the CronJob and its pod."""

import copy
from contextlib import suppress

import pytest
import requests
from ruamel.yaml import YAML

from remedis.sandbox.servers import HOST
from tests.support.cli import remedis
from tests.support.tls import Authority

pytestmark = pytest.mark.platform

BOOK = "[{name: Nightly trim, hosts: all, schedule: '30 3 * * *', tasks: [trim: {key: log, keep_first: 2}]}]"


@pytest.fixture
def create(sandbox, launch):
    """Post an object to the API server."""
    etcd, peers, port = (sandbox.free_port() for _ in range(3))
    store, peer = f"http://{HOST}:{etcd}", f"http://{HOST}:{peers}"
    launch(
        "etcd",
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}", f"--listen-peer-urls={peer}"),
        *(f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"),
        port=etcd,
    )
    authority = Authority(sandbox.folder / "tls")
    certificate, key = authority.server
    (sandbox.folder / "tokens.csv").write_text("token,tester,1,system:masters\n")

    def ask(method, path, **options):
        with requests.Session() as api:
            api.trust_env = False
            api.headers["Authorization"] = "Bearer token"
            return api.request(method, f"https://{HOST}:{port}/{path}", verify=authority.ca, timeout=60, **options)

    def is_ready():
        with suppress(requests.RequestException):
            return ask("GET", "readyz").ok

    launch(
        "kube-apiserver",
        *(f"--etcd-servers={store}", f"--bind-address={HOST}", f"--secure-port={port}"),
        *(f"--advertise-address={HOST}", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}", "--token-auth-file=tokens.csv"),
        *(f"--service-account-key-file={certificate}", f"--service-account-signing-key-file={key}"),
        f"--service-account-issuer=https://{HOST}",
        port=port,
        is_ready=is_ready,
    )
    return lambda path, document, **query: ask(
        "POST", path, json=document, params={"fieldValidation": "Strict", **query}
    )


def test_the_cronjob_and_its_pod_are_admitted_under_the_restricted_standard(sandbox, server, create, tmp_path):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    assert create("api/v1/namespaces", {"metadata": {"name": "ops", "labels": labels}}).ok
    assert create("api/v1/namespaces/ops/serviceaccounts", {"metadata": {"name": "default"}}).ok
    (tmp_path / "book.yml").write_text(BOOK)
    (tmp_path / "vault password").write_text("secret")
    words = ["schedule", tmp_path / "book.yml", "-i", sandbox.inventory(cache=[server]), "--format", "kubernetes"]
    for flags in ([], ["--vault-password-file", tmp_path / "vault password"]):
        assert remedis(*words, "--out", tmp_path, *flags).code == 0
        cronjob = YAML(typ="safe").load(tmp_path / "remedis-nightly-trim.yaml")
        answer = create("apis/batch/v1/namespaces/ops/cronjobs", cronjob, dryRun="All")
        assert answer.status_code == 201, answer.text
        assert "Warning" not in answer.headers

        pod = {"metadata": {"name": "run"}, "spec": cronjob["spec"]["jobTemplate"]["spec"]["template"]["spec"]}
        answer = create("api/v1/namespaces/ops/pods", pod, dryRun="All")
        assert answer.status_code == 201, answer.text

        control = copy.deepcopy(pod)
        del control["spec"]["containers"][0]["securityContext"]
        answer = create("api/v1/namespaces/ops/pods", control, dryRun="All")
        assert answer.status_code == 403
        assert "violates PodSecurity" in answer.json()["message"]
