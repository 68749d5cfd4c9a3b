"""The host's time from a request's bytes to the model's first kernel, which a GPU would spend waiting.

Each stage is timed by itself. The last column is the engine's own path, on which the stages overlap. Only the model's
tokenizer and image settings matter, so the tiny twin gives the 4B's times. Without request files it times the headline
workloads and a 1280×720 screenshot.
"""

import time
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.tables import print_table
from benchmarks.timing import Samples, figure, timed
from onelook import Engine, OnelookError
from onelook.checkpoint import open_checkpoint
from onelook.measure.workloads import Workload, headline_workloads, make_workload, screenshot
from onelook.model.qwen import Model
from onelook.prompt.images import ImageReader, Picture
from onelook.prompt.prompts import Ask, Prompter
from onelook.prompt.recipes import make_recipe
from onelook.prompt.recipes.recipe import Recipe
from onelook.protocol.limits import DEFAULT_MAX_PIXELS, MAX_PROMPT_TOKENS


def stages(workload: Workload, reader: ImageReader, recipe: Recipe) -> list[float]:
    """The seconds to parse the body, to decode, resize and hash its images, and to build its prompts."""

    def build_prompts() -> None:
        step = next(recipe.plan(request, pictures))
        assert isinstance(step, Ask)
        list(step)

    parsing, request = timed(workload.request)
    decoding, pictures = timed(lambda: [reader.read(each.image) for each in request.images])
    return [parsing, decoding, timed(build_prompts)[0]]


def until_first_kernel(workload: Workload, engine: Engine) -> float:
    """The request is stopped where the device's work would begin: at an image's patches, or at a text's embeddings."""
    reached = []

    def stop(*_: object) -> NoReturn:
        reached.append(time.perf_counter())
        raise OnelookError("stopped by the benchmark")

    time.sleep(0.01)  # lets the threads of the previous request finish
    with patch.object(Picture, "patches", stop), patch.object(Model, "embed", stop):
        start = time.perf_counter()
        engine.submit(workload.request()).exception()
    return reached[0] - start


def main() -> None:
    parser = parser_for(__doc__, model="tiny", dtype=False)
    parser.add_argument("files", nargs="*", type=Path, help="request files")
    parser.add_argument("--runs", type=positive, default=50)
    args = parser.parse_args()
    model = find_model(args.model)
    checkpoint = open_checkpoint(model.base, model.adapter)
    config, preprocessing = checkpoint.config, checkpoint.preprocessing
    assert config.vision and preprocessing
    reader = ImageReader(config.vision, preprocessing, DEFAULT_MAX_PIXELS)
    recipe = make_recipe("cua", Prompter(checkpoint.tokenizer(), config, MAX_PROMPT_TOKENS), checkpoint)
    given = [Workload(file.stem, file.read_bytes(), file.parent) for file in args.files]
    wide = make_workload("1280×720", screenshot(1280, 720), {"Save the file.": ["Save", "Cancel"]})

    def row(workload: Workload) -> list[str]:
        runs = [stages(workload, reader, recipe) for _ in range(args.runs)]
        columns = [*zip(*runs, strict=True), [until_first_kernel(workload, engine) for _ in range(args.runs)]]
        return [workload.name, *(figure(Samples(column).median * 1000) for column in columns)]

    head = ["Request", "Parsing, ms", "Images, ms", "Prompts, ms", "To the first kernel, ms"]
    with model.load(cache_size=0, warm_up=False) as engine:
        print_table(head, map(row, given or [*headline_workloads(), wide]))


if __name__ == "__main__":
    main()
