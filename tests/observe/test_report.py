import base64
import re
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from hybridpca import HybridPCA, HybridPCAError, save_model
from hybridpca.observe import report_data
from tests.support import command, correlated, seconds

NAMES = ["<img src=x onerror=alert(1)>", "$a_{1$ & b", "流量, 北", "plain"]


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(correlated(6000, 4), columns=NAMES).assign(time=seconds(range(6000)), pump=np.arange(6000) % 2)
    frame.loc[3000:3199, NAMES[0]] += 12
    frame.loc[4500:4599, NAMES[2]] += 12
    frame.to_parquet("rows.parquet")
    command("monitor", "rows.parquet", "--ignore", "pump", "--window", "1000s", "--store", "store", "--out", "out.csv")
    return pd.read_csv("out.csv")


def test_the_page_in_chromium(output, chromium, tmp_path):
    assert str(tmp_path / "report.html") in command("report", "store", "--scores", "out.csv")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, trouble, asked = browser.new_context(offline=True).new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda item: trouble.append(item))
        page.on("request", lambda request: asked.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        images = page.eval_on_selector_all("img", "all => all.map(one => [one.alt, one.naturalWidth > 0])")
        rows = [row.split("\t") for row in page.locator("#incidents tr").all_inner_texts()]
        browser.close()
    assert not trouble and [url for url in asked if not url.startswith("data:")] == [
        (tmp_path / "report.html").as_uri()
    ]
    assert images == [[name, True] for name in ("Control charts", "Map", "Scree plot", "Loadings", "Over versions")]
    assert rows[1][1:4] == ["2026-01-01 00:50:00", "2026-01-01 00:53:19", "200"] and rows[1][5].startswith(NAMES[0])
    assert rows[2][3] == "100" and rows[2][5].startswith(NAMES[2])
    loadings = re.search(r'alt="Loadings" src="[^,]*,([^"]*)', (tmp_path / "report.html").read_text())[1]
    assert "$a_{1$ &amp; b" in base64.b64decode(loadings).decode()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_incidents_and_peaks_are_those_of_all_the_rows(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(report_data, "_TABLE_ROWS", 5000)
    rng = np.random.default_rng(0)
    score = np.repeat(rng.exponential(0.7, 400), rng.integers(1, 900, 400))
    frame = pd.DataFrame({"spe": score, "model_version": 1, "alarm": score > 1, "score": score, "top_features": "a, b"})
    path = tmp_path / f"out.{suffix}"
    frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path, row_group_size=3000)
    digest = report_data.digest_of(str(path), None, None)
    lengths = sorted((len(list(run)) for alarm, run in groupby(score > 1) if alarm), reverse=True)
    assert (digest.rows, digest.alarms, digest.n_incidents) == (len(score), sum(lengths), len(lengths))
    assert [run.rows for run in digest.incidents] == lengths[:15]
    np.testing.assert_allclose(digest["score peak"], frame.score.groupby(frame.index // digest.step).max())


@pytest.mark.parametrize(
    "job",
    [
        ["run", "--window", "1000rows", "--ignore", "time"],
        ["run", "--method", "hashing", "--components", 2],
        ["monitor", "--window", "1000s", "--components", 1, "--lags", 1],
    ],
    ids=lambda job: " ".join(map(str, job)),
)
def test_other_jobs_have_reports(output, tmp_path, job):
    command(job[0], "rows.parquet", *job[1:], "--store", "other", "--out", "other.parquet")
    command("report", "other", "--scores", "other.parquet")
    page = (tmp_path / "report.html").read_text()
    assert ("Control charts" in page, "<h2>Map" in page) == ("hashing" not in job, "--lags" not in job)


def test_one_key_of_a_fleet(output, tmp_path):
    command(
        "monitor", "rows.parquet", "--model-per", "pump", "--window", "1000s", "--store", "fleet", "--out", "fleet.csv"
    )
    command("report", "fleet", "--scores", "fleet.csv", "--key", 1, "--model-per", "pump")
    assert "3,000 rows of fleet.csv" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "holds no models"),
        ("store --scores rows.parquet", "lacks 'spe'"),
        ("store --scores absent.csv", "absent.csv"),
        ("store --out out.csv", "end in .html"),
        ("store --scores out.csv --key 1", "--model-per"),
    ],
)
def test_mistakes_are_explained(output, arguments, message):
    with pytest.raises(HybridPCAError, match=message):
        command("report", *arguments.split())


def test_a_model_in_a_notebook(tmp_path):
    model = save_model(HybridPCA(2).fit(pd.DataFrame(correlated(100, 4), columns=NAMES)).model_, tmp_path)
    html = model._repr_html_()
    assert "<img" not in html and "&lt;img src=x" in html and f"{model.explained_variance_ratio[1]:.1%}" in html
