"""Measures how often the model of recipes/dalle-small.yaml generates the prompt's color and shape.

Run it as `./run shapes runs/dalle-small`.
"""

import argparse
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy
from PIL import Image

COLORS = {
    **{"red": (230, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 240)},
    **{"yellow": (240, 220, 40), "purple": (170, 60, 220), "white": (240, 240, 240)},
}
SHAPES = ["circle", "square", "triangle"]


def classify_image(file: Path) -> str:
    """Returns the foreground's color and best-matching shape, if their IoU is above 0.8."""
    pixels = numpy.array(Image.open(file), float)
    foreground = pixels.max(axis=2) > 110
    rows, columns = foreground.nonzero()
    if len(rows) < 20:
        return "nothing"
    y, x = (
        (indices - (occupied.min() + occupied.max()) / 2)
        / ((occupied.max() - occupied.min() + 1) / 2)
        for indices, occupied in zip(numpy.indices(foreground.shape), (rows, columns), strict=True)
    )
    box = (abs(x) <= 1) & (abs(y) <= 1)
    templates = [x**2 + y**2 <= 1, box, box & (abs(x) <= (y + 1) / 2)]
    overlaps = [
        (template & foreground).sum() / (template | foreground).sum() for template in templates
    ]
    color = min(COLORS, key=lambda name: ((pixels[foreground] - COLORS[name]) ** 2).sum())
    return f"a {color} {SHAPES[numpy.argmax(overlaps)]}" if max(overlaps) > 0.8 else "unrecognized"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=10, help="samples per prompt")
    parser.add_argument("--sheet", help="output file for the image grid")
    args = parser.parse_args()
    prompts = [f"a {color} {shape}" for color, shape in itertools.product(COLORS, SHAPES)]
    with tempfile.TemporaryDirectory() as name:
        grid = Path(name) / "grid.png"
        command = [args.tandem, "generate", args.model, f"--output={grid}", "--seed=0"]
        command += [f"--samples={args.samples}", *(f"--prompt={prompt}" for prompt in prompts)]
        subprocess.run(command, check=True)
        expected = [prompt for prompt in prompts for _ in range(args.samples)]
        actual = [classify_image(grid.with_stem(f"grid-{i + 1}")) for i in range(len(expected))]
        if args.sheet:
            Path(args.sheet).write_bytes(grid.read_bytes())
    correct_count = sum(a == b for a, b in zip(expected, actual, strict=True))
    unrecognized_count = actual.count("unrecognized")
    print(
        f"{correct_count} of {len(expected)} are correct ({correct_count / len(expected):.1%}); "
        f"{unrecognized_count} are unrecognized"
    )


if __name__ == "__main__":
    main()
