"""A skip is a failure unless its reason is in tests/allowed_skips.txt."""

import sys

from program import ROOT, run_program

TESTS = """
import pytest

def test_listed_reason():
    pytest.skip("needs a GPU")

@pytest.mark.skipif(True, reason="too slow today")
def test_unlisted_reason():
    pass

def test_failed_download(gpt2):
    pass
"""


def test_an_unlisted_skip_and_a_failed_download_fail(tmp_path):
    (tmp_path / "test_inner.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent_module')")
    environment = {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/support"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    arguments = ["-m", "pytest", "-p", "conftest", "--continue-on-collection-errors"]
    completed = run_program(
        *arguments, program=sys.executable, cwd=tmp_path, env=environment, status=1
    )
    assert "1 skipped, 3 errors" in completed.stdout
    assert "cannot download openai-community/gpt2" in completed.stdout
