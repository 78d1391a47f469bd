"""Fixtures for the tests that run the built programs and compare them with Python oracles."""

import os
import re
from pathlib import Path

import buckets
import pytest
import torch  # noqa: F401 (before any wheel that would load the system's older C++ library)

# huggingface_hub overflows on a timeout above about 24 days, and its downloads then fail.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


ALLOWED_SKIPS = (Path(__file__).parent / "allowed_skips.txt").read_text().splitlines()
ALLOWED_SKIPS = [line for line in ALLOWED_SKIPS if line and not line.startswith("#")]
if not os.environ.get("CI"):
    ALLOWED_SKIPS += ["chromium is not installed", "needs openssl"]


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing-oracles",
        action="store_true",
        help="skip tests whose imports or hub models are missing, as on a GPU host with no network",
    )


class ModuleWithOptionalImports(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if not isinstance(error.__cause__, ModuleNotFoundError):
                raise
            pytest.skip(f"{self.name}: {error.__cause__}")


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("--skip-missing-oracles"):
        return ModuleWithOptionalImports.from_parent(parent, path=module_path)


def fail_unlisted_skip(report, config):
    """Turns a skip into a failure unless its reason matches tests/allowed_skips.txt."""
    if not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2]
    is_allowed = any(re.search(pattern, reason) for pattern in ALLOWED_SKIPS)
    if not is_allowed and not config.getoption("--skip-missing-oracles"):
        report.outcome = "failed"
        report.longrepr = f"{reason}\nThis reason is not in tests/allowed_skips.txt."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unlisted_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_unlisted_skip((yield), collector.config)


@pytest.fixture(autouse=True, scope="session")
def isolated_cache(tmp_path_factory):
    os.environ["TANDEM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def download_model(name):
    """Downloads the model `name`, and returns its directory in the Hugging Face cache.

    The skip on failure is not an allowed one, so it fails without --skip-missing-oracles.
    """
    from huggingface_hub import snapshot_download

    try:
        files = ["*.json", "merges.txt", "spiece.model", "model.safetensors"]
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error!r}")


@pytest.fixture(scope="session")
def gpt2():
    return download_model("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return download_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session", params=["google-t5/t5-small", "google/flan-t5-small"])
def t5(request):
    return download_model(request.param)


@pytest.fixture
def training_run(tmp_path):
    from runs import TrainingRun

    return TrainingRun(tmp_path)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A function that creates a bucket; see the `bucket` fixture."""
    with buckets.run_s3_server(tmp_path_factory.mktemp("s3")) as make_bucket:
        yield make_bucket


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    """A function that creates a bucket; see the `bucket` fixture."""
    with buckets.run_gcs_server(tmp_path_factory.mktemp("gcs")) as make_bucket:
        yield make_bucket


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    """An empty bucket: its `address`, the program's `env`, `list`, `read`, `write` and `delete`."""
    return request.getfixturevalue(request.param)()
