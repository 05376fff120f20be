import tempfile

import pytest

from marl_llm.grading import require_sandbox
from marl_llm.sandbox.run import missing_sandbox


@pytest.fixture(params=["namespaces", "landlock"])
def tier(request, monkeypatch):
    """Runs the test on each tier. One that the machine chooses by itself is not asked for."""
    if missing_sandbox() or require_sandbox().name != request.param:
        monkeypatch.setenv("MARL_LLM_SANDBOX", request.param)
    if request.param != "off" and (reason := missing_sandbox()):
        pytest.skip(f"no sandbox: {reason}")
    return request.param


@pytest.fixture
def job_folders(tmp_path_factory, monkeypatch):
    """The folder in which this test's programs get theirs."""
    folder = tmp_path_factory.mktemp("jobs")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder
