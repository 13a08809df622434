import doctest
import re

import pytest

from hybridpca import estimator
from hybridpca.cli.settings import RunSettings
from hybridpca.cluster import routing
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(code, id=page.name) for page in PAGES for code in pattern.findall(page.read_text())]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out or list(tmp_path.iterdir())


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
