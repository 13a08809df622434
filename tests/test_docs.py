import doctest
import re

import numpy as np
import pytest

from hybridpca import Window, estimator, roll_back
from hybridpca.cli.settings import RunSettings
from hybridpca.cluster import routing
from tests.support import ROOT, correlated, pipeline, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(code, id=page.name) for page in PAGES for code in pattern.findall(page.read_text())]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out or list(tmp_path.iterdir())


WITHOUT_HYBRIDPCA = """
import sys
np.save("Z.npy", reduce(sys.argv[1], np.load("X.npy")))
assert "hybridpca" not in sys.modules
"""


@pytest.mark.parametrize("options", [{}, {"standardize": True, "whiten": True, "align": True}])
@pytest.mark.parametrize("code", examples("python consumer"))
def test_the_ten_line_consumer(code, options, bucket, minio, tmp_path):
    source, node, models = pipeline(3, Window("100rows"), **options)
    node.sink_to_snapshots(bucket[0], storage_options=bucket[1])
    np.save(tmp_path / "X.npy", X := correlated(300, 6, offset=5))
    source.emit(X)
    node.flush()
    roll_back(bucket[0], 2, storage_options=bucket[1])
    python("-c", code + WITHOUT_HYBRIDPCA, bucket[0], env=minio, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "Z.npy"), models[1].transform(X), atol=1e-12)
    assert len(list(filter(None, code.splitlines()))) <= 10


@pytest.mark.parametrize("code", examples("yaml"))
def test_yaml_examples_are_valid_settings(code, tmp_path):
    (tmp_path / "job.yaml").write_text(code)
    assert RunSettings.gather(tmp_path / "job.yaml", {}).window in code


@pytest.mark.parametrize("module", [estimator, routing])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
