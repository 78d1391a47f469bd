"""Tandem and huggingface_hub share one cache. Network faults are tested in tests/unit/io."""

import hashlib
import shutil
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from file_server import COMMIT, serve_files
from program import run_program
from transformers import GPT2Config, GPT2LMHeadModel

MODEL = "owner/model"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    sizes = {"n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    GPT2LMHeadModel(config).save_pretrained(directory, max_shard_size=2000)
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def make_hub_env(url, home, **overrides):
    """Returns an environment without the user's cache, token and proxy."""
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "*",
        **overrides,
    }


def export(url, home, output="out", status=0, **env):
    arguments = ["export", MODEL, home / output, "--tokenizer", "bytes"]
    return run_program(*arguments, status=status, env=make_hub_env(url, home, **env))


def test_python_uses_what_tandem_downloaded(files, tmp_path):
    with serve_files(files) as hub, ThreadPoolExecutor() as pool:
        list(pool.map(lambda output: export(hub.url, tmp_path, output), "abc"))
    assert len(hub.downloads) == len(set(hub.downloads))

    cache = tmp_path / "hub"
    report = huggingface_hub.scan_cache_dir(cache)
    assert not report.warnings
    ((revision,),) = (repo.revisions for repo in report.repos)
    assert (revision.commit_hash, revision.refs) == (COMMIT, {"main"})
    for file in revision.files:
        assert file.blob_path.name == hashlib.sha256(files[file.file_name]).hexdigest()
    absent = huggingface_hub.try_to_load_from_cache(MODEL, "model.safetensors", cache)
    assert absent is huggingface_hub._CACHED_NO_EXIST
    _, loading_info = GPT2LMHeadModel.from_pretrained(
        MODEL, cache_dir=cache, local_files_only=True, output_loading_info=True
    )
    assert not any(loading_info.values())


def test_tandem_uses_what_python_downloaded(files, tmp_path):
    # huggingface_hub reads its variables on import, so it runs in a process that inherits none.
    script = f"import huggingface_hub as h\nfor n in {list(files)}: h.hf_hub_download('{MODEL}', n)"
    with serve_files(files) as hub:
        subprocess.run(
            [sys.executable, "-c", script], env=make_hub_env(hub.url, tmp_path), check=True
        )
        hub.downloads.clear()
        export(hub.url, tmp_path, "online")
        assert not hub.downloads
    assert "Using the cached copy" in export(hub.url, tmp_path, "unreachable").stderr
    assert "cached copy" not in export(hub.url, tmp_path, "offline", HF_HUB_OFFLINE="1").stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="making a certificate needs openssl")
def test_a_private_certificate_authority_must_be_configured(files, tmp_path):
    pem = tmp_path / "hub.pem"
    command = "req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext"
    address = "subjectAltName=IP:127.0.0.1"
    run_program(
        *command.split(), address, "-keyout", pem, "-out", pem, program=shutil.which("openssl")
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    unset = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"], "")
    with serve_files(files, tls) as hub:
        assert "certificate" in export(hub.url, tmp_path, status=2, **unset).stderr
        for name in unset:
            export(hub.url, tmp_path / name, **{**unset, name: str(pem)})
