"""`tandem export` preserves the weights that torch, safetensors and transformers save."""

import json
import zipfile

import pytest
import safetensors.torch
import torch
from program import run_program
from transformers import GPT2Config, GPT2LMHeadModel

ZIP_OR_LEGACY = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"n_positions": 9, "n_embd": 6, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


@pytest.fixture
def model_directory(model, tmp_path):
    """A model directory without weights."""
    model.config.save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def export(model_directory, status=0):
    return run_program(
        "export",
        model_directory,
        model_directory.parent / "out",
        "--tokenizer",
        "bytes",
        status=status,
    )


def assert_exports(model_directory, model):
    export(model_directory)
    weights = safetensors.torch.load_file(model_directory.parent / "out/model.safetensors")
    expected = {name: value.detach() for name, value in model.named_parameters()}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def save_bin(value, model_directory, zipped=True, name="pytorch_model.bin", **options):
    torch.save(value, model_directory / name, _use_new_zipfile_serialization=zipped, **options)


def test_writes_the_same_bytes_as_safetensors(model, model_directory):
    model.save_pretrained(model_directory)
    assert_exports(model_directory, model)
    written = (model_directory.parent / "out/model.safetensors").read_bytes()
    assert written == safetensors.torch.save(safetensors.torch.load(written), {"format": "pt"})


def test_sharded_safetensors(model, model_directory):
    model.to(torch.bfloat16).save_pretrained(model_directory, max_shard_size=1000)
    assert len(list(model_directory.glob("*.safetensors"))) > 2
    assert_exports(model_directory, model)


@ZIP_OR_LEGACY
@pytest.mark.parametrize(
    ("dtype", "protocol"), [(torch.float32, 2), (torch.float16, 4), (torch.bfloat16, 5)], ids=str
)
def test_state_dict(model, model_directory, zipped, dtype, protocol):
    save_bin(model.to(dtype).state_dict(), model_directory, zipped, pickle_protocol=protocol)
    assert_exports(model_directory, model)


@ZIP_OR_LEGACY
def test_parameters_that_view_one_storage(model, model_directory, zipped):
    parameters = dict(model.named_parameters())
    flat = torch.cat([value.detach().t().flatten() for value in parameters.values()])
    slices = flat.split([value.numel() for value in parameters.values()])
    views = {
        name: torch.nn.Parameter(flat_slice.view(value.t().shape).t())
        for (name, value), flat_slice in zip(parameters.items(), slices, strict=True)
    }
    views["transformer.wte.weight"].note = "a parameter with attributes is pickled differently"
    save_bin(views, model_directory, zipped)
    assert_exports(model_directory, model)


def test_sharded_bin(model, model_directory):
    state = model.state_dict()
    shards = {name: f"part-{index % 3}.bin" for index, name in enumerate(state)}
    for shard in set(shards.values()):
        save_bin(
            {name: state[name] for name in state if shards[name] == shard},
            model_directory,
            name=shard,
        )
    (model_directory / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": shards})
    )
    assert_exports(model_directory, model)


@ZIP_OR_LEGACY
def test_pickled_code_is_rejected_by_name(model_directory, zipped):
    class CreatesFileOnLoad:
        def __reduce__(self):
            return open, (str(model_directory / "ran"), "w")

    save_bin({"weight": CreatesFileOnLoad()}, model_directory, zipped)
    assert "io.open, and pickled code is never run" in export(model_directory, status=2).stderr
    assert not (model_directory / "ran").exists()


def test_a_training_checkpoint_is_rejected(model, model_directory):
    save_bin({"model": model.state_dict(), "loss": 1.5}, model_directory)
    assert "'model' is not a tensor" in export(model_directory, status=2).stderr


def test_a_compressed_archive_is_rejected(model, model_directory):
    save_bin(model.state_dict(), model_directory, name="plain.bin")
    with (
        zipfile.ZipFile(model_directory / "plain.bin") as plain,
        zipfile.ZipFile(model_directory / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert "repacked with compression" in export(model_directory, status=2).stderr
