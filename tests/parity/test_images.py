"""The image tokenizer against taming-transformers, and a run's image input and output."""

import json
import sys
from types import ModuleType

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch
import yaml
from families import configure_dalle
from PIL import Image, ImageOps
from program import ROOT, run_program
from runs import EOS_TOKEN_ID, read_jsonl
from taming.modules.diffusionmodules.model import Decoder, Encoder
from taming.modules.vqvae.quantize import GumbelQuantize, VectorQuantizer2

VQGAN_CONFIG = {"resolution": 16, "in_channels": 3, "out_ch": 3, "z_channels": 6, "double_z": False}
VQGAN_CONFIG |= {"ch": 32, "ch_mult": [1, 2, 3], "num_res_blocks": 2, "attn_resolutions": [8]}


class TamingVqModel(torch.nn.Module):
    """The modules of taming-transformers' VQModel, which itself needs Lightning."""

    def __init__(self, gumbel):
        super().__init__()
        torch.manual_seed(0)
        self.gumbel, self.encoder, self.decoder = (
            gumbel,
            Encoder(**VQGAN_CONFIG),
            Decoder(**VQGAN_CONFIG),
        )
        self.quant_conv, self.post_quant_conv = torch.nn.Conv2d(6, 6, 1), torch.nn.Conv2d(6, 6, 1)
        self.quantize = GumbelQuantize(6, 6, 77) if gumbel else VectorQuantizer2(77, 6, 0.25)
        self.loss = torch.nn.Linear(1, 1)
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        self.requires_grad_(False)

    def encode(self, pixels):
        z = self.quant_conv(self.encoder(torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1))
        codes = self.quantize.proj(z).argmax(1) if self.gumbel else self.quantize(z)[2][2]
        return codes.flatten().tolist()

    def decode(self, codes):
        z = self.quantize.get_codebook_entry(torch.tensor(codes), (1, 4, 4, 6))
        return (self.decoder(self.post_quant_conv(z))[0].permute(1, 2, 0).clamp(-1, 1) + 1) * 127.5

    def save(self, directory, monkeypatch):
        """Saves a checkpoint and its configs in Lightning's layout."""
        name = "pytorch_lightning.callbacks.model_checkpoint"
        callback = type("ModelCheckpoint", (), {"__module__": name})
        for module in (name, "pytorch_lightning", "pytorch_lightning.callbacks"):
            monkeypatch.setitem(sys.modules, module, ModuleType(module))
        sys.modules[name].ModelCheckpoint = callback
        for part in ("checkpoints", "configs"):
            (directory / part).mkdir(parents=True)
        state = {"epoch": 3, "callbacks": {callback: {"best_model_score": torch.ones(())}}}
        torch.save(state | {"state_dict": self.state_dict()}, directory / "checkpoints/last.ckpt")
        model = {"target": "x", "params": {"embed_dim": 6, "n_embed": 77, "ddconfig": VQGAN_CONFIG}}
        (directory / "configs/model.yaml").write_text(yaml.safe_dump({"model": model}))
        (directory / "configs/lightning.yaml").write_text("lightning: {}")


def make_noise(seed, *size):
    return numpy.random.default_rng(seed).integers(0, 256, size, numpy.uint8)


def prepare_sequences(training_run, *settings, count):
    arguments = ["data={shuffle: false, holdout: 0}", "--show", count, "--json"]
    completed = run_program("prepare", training_run.recipe, *settings, *arguments)
    return [json.loads(line) for line in completed.stdout.splitlines()], completed.stderr


def decode_caption(sequence):
    return bytes(sequence["inputs"][1 : sequence["inputs"].index(EOS_TOKEN_ID, 1)]).decode()


@pytest.mark.parametrize("gumbel", [False, True])
def test_codes_and_pixels_agree_with_taming(training_run, gumbel, monkeypatch):
    oracle, images = TamingVqModel(gumbel), training_run.directory / "images"
    oracle.save(training_run.directory / "vqgan", monkeypatch)
    images.mkdir()
    for seed in range(6):
        Image.fromarray(make_noise(seed, 16, 16, 3)).save(images / f"{seed}.png")
        (images / f"{seed}.txt").write_text("noise")
    source = training_run.directory / ("vqgan/checkpoints/last.ckpt" if gumbel else "vqgan")
    settings = [
        *configure_dalle(training_run),
        f"model.image_tokenizer={source}",
        f"data.train={images}",
    ]
    for seed, sequence in enumerate(prepare_sequences(training_run, *settings, count=6)[0]):
        assert sequence["targets"][-16:] == oracle.encode(make_noise(seed, 16, 16, 3))

    training_run.train(*settings, 'sample={prompt: "one\\ntwo", images: 3}', "eval.every=4")
    assert Image.open(training_run.output / "samples/step-4.png").size == (3 * 18 - 2, 2 * 18 - 2)
    (training_run.directory / "vqgan").rename(training_run.directory / "moved")
    run_program("export", training_run.output, training_run.directory / "export")
    output = training_run.directory / "new/grid.png"
    command = [
        "generate",
        training_run.directory / "export",
        "--prompt=a",
        "--samples=3",
        "--batch=2",
        "--json",
    ]
    grid = None
    for index, line in enumerate(run_program(*command, "--output", output).stdout.splitlines()):
        actual = numpy.array(Image.open(output.with_name(f"grid-{index + 1}.png")))
        assert (torch.tensor(actual) - oracle.decode(json.loads(line)["ids"])).abs().max() < 0.6
        grid = numpy.array(Image.open(output))
    assert (grid[18:, :16] == actual).all()


def test_an_image_directory_with_mixed_formats_and_captions(training_run):
    images = training_run.directory / "my [images]"
    (images / "more").mkdir(parents=True)
    smooth = Image.fromarray(make_noise(0, 3, 5, 3)).resize((50, 30), Image.BICUBIC)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        smooth.save(images / f"a{orientation}.JPG", exif=exif, quality=95)
    smooth.convert("L").save(images / "b.png")
    smooth.convert("P").save(images / "c.jpeg", format="PNG")
    Image.new("RGBA", (16, 16), (9, 9, 9, 0)).save(images / "more/d.png")
    (images / "truncated.jpg").write_bytes((images / "a1.JPG").read_bytes()[:-200])
    (images / "text.png").write_text("not an image")
    (images / "._b.png").write_text("a Mac's")
    training_run.config.write_text(json.dumps({"model_type": "vqgan", **VQGAN_CONFIG}))
    sequences, log = prepare_sequences(
        training_run, "data.length=auto", f"data.train={images}", count=11
    )
    assert "truncated.jpg is not a readable" in log and "text.png is not a readable" in log
    assert "2 of 13 images" in log
    for sequence, file in zip(
        sequences, [*sorted(images.glob("[ab]*")), images / "c.jpeg"], strict=False
    ):
        upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        left, top = ((side - 30) // 2 for side in upright.size)
        expected = upright.crop((left, top, left + 30, top + 30)).resize((16, 16), Image.BILINEAR)
        assert abs(numpy.array(expected).flatten() - sequence["inputs"]).max() <= 2, file
    assert set(sequences[10]["inputs"]) == {255}

    vqgan = training_run.directory / "vqgan"
    training_run.train(
        "data.length=auto", f"data.train={images}", "model.set.n_embed=77", f"output={vqgan}"
    )
    (images / "b.TXT").write_bytes(b"\xef\xbb\xbfgrey\r\n")
    (images / "more/metadata.jsonl").write_bytes(
        b'\xef\xbb\xbf{"file_name": "d.png", "text": "blank"}\r\n\r\n'
        b'{"file_name": "lost.png", "caption": "lost"}'
    )
    settings = [*configure_dalle(training_run), f"data.train={images}"]
    assert "set model.image_tokenizer" in training_run.train(*settings, status=2).stderr
    settings.append(f"model.image_tokenizer={vqgan}")
    sequences, log = prepare_sequences(training_run, *settings, count=2)
    assert [*map(decode_caption, sequences)] == ["grey", "blank"]
    assert "a1.JPG has no caption" in log and "lost.png" in log
    (images / "b.TXT").write_text("gray")
    assert decode_caption(prepare_sequences(training_run, *settings, count=1)[0][0]) == "gray"


@pytest.mark.parametrize("file_format", ["jsonl", "list", "binary"])
def test_the_upstream_filters_apply_to_records(training_run, file_format):
    settings = configure_dalle(training_run)
    valid_record = {
        "caption": "fine",
        "NSFW": "UNLIKELY",
        "original_width": 100,
        "original_height": 200.0,
    }
    invalid_changes = [
        {"caption": "né"},
        {"caption": None},
        {"NSFW": "UNSURE"},
        {"NSFW": None},
        {"code": None},
    ]
    invalid_changes += [{"original_width": 99}, {"original_width": 0}, {"original_height": None}]
    changes = [{}, *invalid_changes, {"caption": "an overlong caption"}]
    records = [
        valid_record | {"code": list(range(i, i + 16))} | change for i, change in enumerate(changes)
    ]

    def write_records():
        if file_format == "jsonl":
            training_run.corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
            return training_run.corpus
        table = [dict(record) for record in records]
        for record in table if file_format == "binary" else []:
            record["code"] = record["code"] and numpy.array(record["code"], "<i2").tobytes()
        file = training_run.directory / "codes.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), file, row_group_size=7)
        return file

    sequences, log = prepare_sequences(
        training_run, *settings, f"data.train={write_records()}", count=2
    )
    assert [*map(decode_caption, sequences)] == ["fine", "an overl"]
    assert [sequence["targets"][-16:] for sequence in sequences] == [
        records[0]["code"],
        records[-1]["code"],
    ]
    assert sequences[0]["labels"][:6] == [*b"fine", EOS_TOKEN_ID, -1]
    assert "truncated 1 overlong record; dropped 8 records by the filters" in log
    for code in ([1] * 15, [77] * 16, [-1] * 16):
        records[-1]["code"] = code
        log = training_run.train(*settings, f"data.train={write_records()}", status=2).stderr
        assert "10: the code is not 16 integers below 77" in log


def test_the_small_recipe_trains_its_image_tokenizer_first(training_run):
    recipes = training_run.directory / "recipes"
    recipes.mkdir()
    for name, steps in [("vqgan-small.yaml", 30), ("dalle-small.yaml", 30)]:
        recipe = yaml.safe_load((ROOT / "recipes" / name).read_text())
        recipe["train"]["steps"], recipe["schedule"]["warmup"] = steps, 5
        recipe["model"]["set"] |= {"resolution": 8} if "vqgan" in name else {}
        (recipes / name).write_text(yaml.safe_dump(recipe))
    run_program("train", recipes / "dalle-small.yaml", cwd=training_run.directory)
    for name in ("vqgan", "dalle"):
        first, *_, last = read_jsonl(training_run.directory / f"runs/{name}-small/validation.jsonl")
        assert last["sets"]["holdout"]["loss"] < 0.7 * first["sets"]["holdout"]["loss"]
    model = training_run.directory / "runs/dalle-small"
    assert "--output FILE.png" in run_program("generate", model, "--prompt=a", status=2).stderr
    assert (
        "does not support text generation"
        in run_program(
            "generate", training_run.directory / "runs/vqgan-small", "--prompt=a", status=2
        ).stderr
    )
