import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from remedis.sandbox.servers import HOST
from tests.support.cli import remedis

pytestmark = pytest.mark.platform


def test_the_files_of_two_jobs_are_both_served_also_for_the_same_host(sandbox, server, launch, tmp_path):
    port, files = sandbox.free_port(), ["hourly.prom", "nightly.prom"]
    collectors = "--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={tmp_path}"
    launch("prometheus-node-exporter", f"--web.listen-address={HOST}:{port}", *collectors, port=port)
    for name in files:
        remedis("doctor", "--url", server.url, "--sample-for", "10ms", "--prometheus", tmp_path / name)
    with requests.Session() as session:
        session.trust_env = False
        served = session.get(f"http://{HOST}:{port}/metrics", timeout=60).text
    families = {family.name: family.samples for family in text_string_to_metric_families(served)}
    for gauge in ("remedis_doctor_last_run_timestamp_seconds", "remedis_up"):
        assert sorted(sample.labels.get("textfile") for sample in families[gauge]) == files
    assert [sample.value for sample in families["node_textfile_scrape_error"]] == [0]
