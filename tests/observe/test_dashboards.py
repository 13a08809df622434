import json
import os
from contextlib import nullcontext

import jsonschema
import pytest
import requests
import yaml

from hybridpca import HybridPCAError
from hybridpca.observe.dashboards import DATA_SOURCE_UID, as_text, dashboards
from tests.observe.grafana import TOKEN, VIEWER_TOKEN, stand_in
from tests.servers import free_port
from tests.support import ROOT, command

FOLDER = ROOT / "monitoring/grafana"


@pytest.fixture
def grafana_files(shared):
    return shared.parent / "grafana"


def test_the_json_is_not_stale():
    stored = {path.stem: path.read_text() for path in (FOLDER / "dashboards").iterdir()}
    remedy = "Run: hybridpca dashboards write monitoring/grafana/dashboards"
    assert stored == {uid: as_text(definition) for uid, definition in dashboards().items()}, remedy
    (source,) = yaml.safe_load((FOLDER / "provisioning/datasources/hybridpca.yml").read_text())["datasources"]
    assert source["uid"] == DATA_SOURCE_UID


@pytest.mark.parametrize("uid", dashboards())
def test_a_dashboard_passes_the_schemas(grafana_files, uid):
    def validate(value, name, definition):
        schema = json.loads((grafana_files / f"{name}.jsonschema.json").read_text())
        jsonschema.validate(value, schema | {"$ref": f"#/definitions/{definition}"})

    dashboard = dashboards()[uid]
    validate(dashboard, "dashboard", "Dashboard")
    panels = dashboard["panels"]
    for panel in panels:
        validate(panel, "dashboard", "Panel")
        validate(panel["options"], "timeseries", "Options")
        validate(panel["fieldConfig"]["defaults"].get("custom", {}), "timeseries", "FieldConfig")
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])
        for target in panel["targets"]:
            validate(target, "prometheus", "Dataquery")
            assert 'job=~"$job"' in target["expr"]
    assert len({panel["id"] for panel in panels}) == len({str(panel["gridPos"]) for panel in panels}) == len(panels)
    assert {panel["title"] for panel in panels[:2]} == {"End-to-end latency", "Condition number"}
    with pytest.raises(jsonschema.ValidationError):
        validate(panels[0] | {"gridPos": {"h": "tall"}}, "dashboard", "Panel")


@pytest.mark.parametrize("prefix", ["", "/tools/grafana"])
def test_pushing_is_safe_to_repeat(grafana_files, monkeypatch, prefix):
    """With $HYBRIDPCA_TEST_GRAFANA and $GRAFANA_TOKEN, on a real Grafana."""
    real = None if prefix else os.environ.get("HYBRIDPCA_TEST_GRAFANA")
    monkeypatch.setenv("GRAFANA_TOKEN", token := os.environ["GRAFANA_TOKEN"] if real else TOKEN)
    with nullcontext(real) if real else stand_in(grafana_files / "routes-v13.0.tsv", prefix) as address:
        url = address.rstrip("/") + prefix

        def stored(path):
            return requests.get(f"{url}/api/{path}", headers={"Authorization": f"Bearer {token}"}, timeout=10).json()

        for given, expected in (("http://first:9090",) * 2, (None, "http://first:9090"), ("http://second:9090",) * 2):
            said = command("dashboards", "push", "--url", f"{url}/", *(["--prometheus", given] if given else []))
            assert stored(f"datasources/uid/{DATA_SOURCE_UID}")["url"] == expected and token not in said
        for uid, definition in dashboards().items():
            found = stored(f"dashboards/uid/{uid}")
            assert (found["meta"]["folderUid"], f"{url}/d/{uid}" in said) == ("hybridpca", True)
            assert [panel["title"] for panel in found["dashboard"]["panels"]] == [
                p["title"] for p in definition["panels"]
            ]


@pytest.mark.parametrize(
    ("url", "token", "message"),
    [
        ("{}/grafana", "glsa_wrong", "401.*GRAFANA_TOKEN"),
        ("{}/grafana", VIEWER_TOKEN, "403.*Admin"),
        ("{}/grafana", "", "GRAFANA_TOKEN is empty"),
        ("{}/grafana", "glsa_two\nlines", "unusual letters"),
        ("{}", TOKEN, "404.*sub-path"),
        ("{}/site", TOKEN, "does not answer as Grafana"),
        ("{}/moved", TOKEN, "redirects to /grafana"),
        ("http://127.0.0.1:{port}", TOKEN, "cannot be reached"),
        ("127.0.0.1:{port}", TOKEN, "must be http or https"),
    ],
)
def test_a_mistake_is_explained_without_the_token(grafana_files, monkeypatch, url, token, message):
    monkeypatch.setenv("GRAFANA_TOKEN", token)
    with (
        stand_in(grafana_files / "routes-v13.0.tsv", "/grafana") as address,
        pytest.raises(HybridPCAError, match=message) as error,
    ):
        command("dashboards", "push", "--url", url.format(address, port=free_port()))
    assert "glsa" not in str(error.value)
