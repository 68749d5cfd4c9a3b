"""What each of an agent's interfaces adds to a decision, and what reading a web page costs as the page grows.

The default model answers in milliseconds, so the times are mostly the interfaces' own. It needs the `browser` and
`mcp` extras, and `chromium` on the PATH or Playwright's own.
"""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import mcp
from playwright.async_api import async_playwright

import onelook
from benchmarks.arguments import parser_for, positive
from benchmarks.models import Model, find_model
from benchmarks.servers import ONELOOK, serve
from benchmarks.tables import print_table
from benchmarks.timing import Samples
from onelook.browser import AsyncLook
from onelook.browser.elements import find_elements
from onelook.demo.screens import Screen

QUESTION = "Is a dialog open?"
ONE_THREAD = ("--threads", "1")  # three engines run side by side, and their idle threads would spin against each other
SIZES = ((1280, 800), (3840, 2160))


async def milliseconds(call: Callable[[int], Awaitable[object]], runs: int) -> Samples:
    """`call` gets the number of the run. Run 0 is a warm-up."""
    samples = Samples()
    for run in range(runs + 1):
        start = time.perf_counter()
        await call(run)
        samples.append(1000 * (time.perf_counter() - start))
    return Samples(samples[1:])


def screenshots(folder: Path, size: tuple[int, int], count: int) -> Iterator[Path]:
    for seed in range(count):
        Screen.random(seed).draw().resize(size).save(path := folder / f"{size[0]}-{seed}.png", compress_level=1)
        yield path


async def interfaces(model: Model, folder: Path, runs: int) -> None:
    """No engine sees a screenshot twice with its cache on, so each call pays for a whole look."""
    questions = {"q": onelook.Noul(instructions=QUESTION)}
    command = [*ONELOOK, "mcp", "--allow-folder", str(folder), *model.flags, *ONE_THREAD]
    stdio = mcp.StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))
    files = [list(screenshots(folder, size, runs + 1)) for size in SIZES]
    async with mcp.Client(stdio) as tool:
        with (
            model.load(cache_size=0, threads=1) as engine,
            serve(*model.flags, *ONE_THREAD, "--cache-size", 0) as server,
        ):
            client = onelook.connect(server.url)

            async def blocking(path: Path) -> None:
                engine.decide(onelook.Image(path), questions)

            async def through_mcp(path: Path) -> None:
                result = await tool.call_tool(
                    "decide", {"screenshot_path": str(path), "questions": [{"ask": QUESTION}]}
                )
                assert not result.is_error, result.content

            ways: dict[str, Callable[[Path], Awaitable[object]]] = {
                "`engine.decide`": blocking,
                "`engine.decide_async`": lambda path: engine.decide_async(onelook.Image(path), questions),
                "`onelook.connect`": lambda path: client.decide_async(onelook.Image(path), questions),
                "`onelook mcp`": through_mcp,
            }

            async def time_of(way: Callable[[Path], Awaitable[object]], paths: list[Path]) -> Samples:
                return await milliseconds(lambda run: way(paths[run]), runs)

            rows = [[name, *[await time_of(way, paths) for paths in files]] for name, way in ways.items()]
    print_table(["One question, ms", *(f"{width}×{height}" for width, height in SIZES)], rows)


async def pages(model: Model, runs: int) -> None:
    """A table with a link and two buttons in each row. About 90 controls fit in the viewport."""
    row = "<tr><td><a href=#>User {0}</a><td>user{0}@example.org<td><button>Edit</button> <button>Delete</button>"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, rows = await browser.new_page(viewport={"width": 1280, "height": 800}), []
        with model.load(cache_size=0, threads=1) as engine:
            look = AsyncLook(engine, page)
            for count in (40, 400):
                await page.set_content(f"<table>{''.join(map(row.format, range(count)))}</table>")
                finding = await milliseconds(lambda _: find_elements(page, page.locator(":root"), ()), runs)
                rows.append([f"{3 * count:,}", finding, await milliseconds(lambda _: look.ask(QUESTION), runs)])
    print_table(["Controls on the page", "Finding and labelling them, ms", "`look.ask`, ms"], rows)


def main() -> None:
    parser = parser_for(__doc__, model="demo", dtype=False)
    parser.add_argument("--runs", type=positive, default=9)
    arguments = parser.parse_args()
    model = find_model(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(interfaces(model, Path(folder), arguments.runs))
    asyncio.run(pages(model, arguments.runs))


if __name__ == "__main__":
    main()
