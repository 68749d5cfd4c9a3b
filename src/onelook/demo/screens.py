"""Seeded screens of a small made-up backup app. Six facts vary, and so do the layout, the words and the shades."""

from dataclasses import dataclass
from random import Random

from PIL import Image

from onelook.demo.canvas import Canvas, Colour, mix

SIZE = (640, 384)
WHITE = (255, 255, 255)
BANNERS = {
    "success": ((34, 170, 90), ("All changes are saved.", "Your account is verified.", "Connected to the server.")),
    "warning": ((240, 180, 10), ("Storage is almost full.", "Your trial ends in 3 days.", "The battery is low.")),
    "error": ((232, 56, 56), ("The server cannot be reached.", "Payment failed.", "Two files could not be read.")),
    "information": (
        (30, 150, 235),
        ("A new version is available.", "Maintenance starts on Sunday.", "Tip: drag to sort."),
    ),
}
APPS = ("Backup", "Vault", "Cloud Drive", "Archive", "Photo Sync", "File Keeper")
PAGES = ("Home", "Files", "Shared", "Recent", "Devices", "History", "Account", "Settings", "Trash")
FILES = ("report.pdf", "budget.xlsx", "notes.md", "holiday.jpg", "slides.key", "invoice.pdf", "logo.svg", "talk.mp4")
DIALOGS = (
    ("Save changes?", "Your edits are not saved yet.", "Save"),
    ("Install update?", "The app will restart once.", "Install"),
    ("Sign in again", "Your session has expired.", "Sign in"),
    ("Empty the trash?", "This cannot be undone.", "Empty"),
)
PERCENTAGES = ((0,), (20, 25, 30, 35), (65, 70, 75, 80), (100,))
COLUMN = 232  # the width of a column of cards, in pixels


@dataclass(frozen=True)
class Screen:
    """The facts of one screen. `seed` decides everything else, so changing a fact leaves the rest in place."""

    seed: int
    dark: bool
    banner: str | None
    dialog: bool
    switch: bool
    checkbox: bool
    progress: int
    """From 0, not started, to 3, done."""

    @classmethod
    def random(cls, seed: int) -> Screen:
        rng = Random(f"facts {seed}")
        dark, dialog, switch, checkbox = (rng.random() < share for share in (0.5, 0.4, 0.55, 0.55))
        return cls(seed, dark, rng.choice([*BANNERS, None]), dialog, switch, checkbox, rng.randrange(4))

    def draw(self) -> Image.Image:
        return _Painter(self).paint()

    def targets(self) -> dict[str, tuple[int, int, int, int]]:
        """The x, y, width and height of what a click can change, by the name of the fact that it changes."""
        painter = _Painter(self)
        painter.paint()
        return painter.targets


class _Painter:
    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self.rng = rng = Random(f"looks {screen.seed}")
        tint = rng.choice([(128, 128, 128), (100, 120, 165), (150, 128, 108)])
        self.card = mix((38, 40, 46) if screen.dark else WHITE, tint, rng.uniform(0, 0.04))
        self.page = mix((16, 17, 21) if screen.dark else WHITE, tint, rng.uniform(0.07, 0.13))
        self.ink = (236, 238, 242) if screen.dark else (24, 27, 34)
        self.faint = mix(self.card, self.ink, 0.62)
        self.line = mix(self.card, self.ink, 0.16)
        self.accent = rng.choice([(37, 99, 235), (59, 90, 240), (20, 110, 245)])
        self.radius = rng.choice([4, 8, 12])
        self.canvas = Canvas(SIZE, self.page)
        self.targets: dict[str, tuple[int, int, int, int]] = {}

    def paint(self) -> Image.Image:
        rng, controls_first = self.rng, self.rng.random() < 0.5
        left = rng.randrange(128, 149)
        right = left + COLUMN + 12
        banner_y, top = rng.choice([(46, 98), (332, 48)])
        self.window(left - 14)
        self.controls(left if controls_first else right, top)
        self.files(right if controls_first else left, top)
        wording, dialog_y, dialog_x = rng.randrange(12), top + rng.randrange(30, 100), rng.randrange(56)
        if self.screen.banner:
            self.banner(left, banner_y, self.screen.banner, wording)
        if self.screen.dialog:
            self.dialog(right - 4 if controls_first else left - dialog_x, dialog_y, wording)
        return self.canvas.image

    def window(self, sidebar: int) -> None:
        canvas, rng = self.canvas, self.rng
        canvas.box(0, 0, SIZE[0], 34, self.card)
        canvas.box(0, 34, sidebar, SIZE[1] - 34, self.card)
        canvas.box(0, 34, SIZE[0], 1, self.line)
        for index, colour in enumerate([(255, 95, 87), (254, 188, 46), (40, 200, 64)]):
            canvas.box(14 + 18 * index, 12, 11, 11, colour, 6)
        canvas.text(sidebar + 14, 17, rng.choice(APPS), self.ink)
        pages = sorted(rng.sample(PAGES, rng.randrange(4, 8)), key=PAGES.index)
        current = rng.choice(pages)
        for index, page in enumerate(pages):
            if page == current:
                canvas.box(8, 46 + 32 * index, sidebar - 16, 28, self.line, 6)
            canvas.text(20, 60 + 32 * index, page, self.ink if page == current else self.faint)

    def controls(self, x: int, y: int) -> None:
        for control in self.rng.sample([self.switch, self.checkbox, self.progress], 3):
            height = self.rng.randrange(68, 85, 4)
            self.canvas.box(x, y, COLUMN, height, self.card, self.radius)
            control(x + 16, y + height // 2)
            y += height + 10

    def switch(self, x: int, y: int) -> None:
        on = self.screen.switch
        self.targets["switch"] = (x + 144, y - 15, 56, 30)
        self.canvas.text(x, y - 9, "Sync", self.ink, 16)
        self.canvas.text(x, y + 11, "Across your devices", self.faint, 12)
        self.canvas.box(x + 144, y - 15, 56, 30, (48, 200, 96) if on else mix(self.card, self.ink, 0.25), 15)
        self.canvas.box(x + (173 if on else 147), y - 12, 24, 24, WHITE, 12)

    def checkbox(self, x: int, y: int) -> None:
        self.targets["checkbox"] = (x, y - 14, 28, 28)
        self.canvas.box(x, y - 14, 28, 28, self.accent if self.screen.checkbox else self.faint, 6)
        if self.screen.checkbox:
            self.canvas.tick(x, y - 14, 28, WHITE)
        else:
            self.canvas.box(x + 2, y - 12, 24, 24, self.card, 4)
        self.canvas.text(x + 42, y, "I accept the terms", self.ink, 16)

    def progress(self, x: int, y: int) -> None:
        percentages = PERCENTAGES[self.screen.progress]
        percent = percentages[self.rng.randrange(4) % len(percentages)]
        self.canvas.text(x, y - 13, "Upload", self.ink, 16)
        self.canvas.text(x + 194 - 8 * len(str(percent)), y - 13, f"{percent}%", self.faint, 12)
        self.canvas.box(x, y + 6, 200, 14, self.line, 7)
        if percent:
            self.canvas.box(x, y + 6, 2 * percent, 14, (168, 85, 247), 7)

    def files(self, x: int, y: int) -> None:
        names = self.rng.sample(FILES, self.rng.randrange(3, 7))
        self.canvas.box(x, y, COLUMN, 50 + 36 * len(names), self.card, self.radius)
        self.canvas.text(x + 16, y + 24, "Recent files", self.ink, 16)
        for index, name in enumerate(names):
            middle = y + 62 + 36 * index
            self.canvas.box(x + 16, middle - 10, 16, 20, self.line, 3)
            self.canvas.text(x + 44, middle, name, self.ink)
            self.canvas.text(x + 178, middle, f"{self.rng.randrange(10, 99)} MB", self.faint, 12)

    def banner(self, x: int, y: int, kind: str, wording: int) -> None:
        colour, messages = BANNERS[kind]
        self.canvas.box(x, y, 2 * COLUMN + 12, 40, mix(self.card, colour, 0.3), self.radius)
        self.canvas.box(x + 16, y + 13, 14, 14, colour, 7)
        self.canvas.text(x + 42, y + 20, messages[wording % len(messages)], self.ink)

    def dialog(self, x: int, y: int, wording: int) -> None:
        """It covers the file list, never a control, so that every question can still be answered."""
        title, body, verb = DIALOGS[wording % len(DIALOGS)]
        surface: Colour = mix(self.card, WHITE, 0.08)
        self.targets["dialog"] = (x + 58, y + 88, 76, 32)
        self.canvas.dim(0.25)
        self.canvas.box(x - 1, y - 1, 238, 138, mix(surface, self.ink, 0.3), 13)
        self.canvas.box(x, y, 236, 136, surface, 12)
        self.canvas.text(x + 20, y + 30, title, self.ink, 18)
        self.canvas.text(x + 20, y + 58, body, self.faint)
        self.canvas.box(x + 58, y + 88, 76, 32, mix(surface, self.ink, 0.12), 6)
        self.canvas.text(x + 74, y + 104, "Cancel", self.ink)
        self.canvas.box(x + 142, y + 88, 76, 32, self.ink, 6)
        self.canvas.text(x + 180 - 3 * len(verb), y + 104, verb, surface)
