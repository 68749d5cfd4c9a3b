"""The demo's app as a web page, on which a browser agent can be tried without a real model."""

import base64
import io
from dataclasses import replace
from itertools import product

from onelook.demo.screens import SIZE, Screen

VIEWPORT = {"width": SIZE[0], "height": SIZE[1]}
"""The page must fill the browser's viewport exactly, or the demo model does not recognise it."""

_PAGE = """<!doctype html>
<html lang="en">
<title>Backup</title>
<style>body {{ margin: 0; overflow: hidden }} img, input, button {{ position: absolute; margin: 0 }}</style>
{pictures}
{controls}
<script type="module">
  const [body, pictures] = [document.body, [...document.images]];
  const [dialog, checkbox, toggle] = ["dialog", "checkbox", "switch"].map((id) => document.getElementById(id));
  let progress = {progress};
  function show() {{
    const open = Boolean(dialog?.isConnected);
    checkbox.disabled = toggle.disabled = open;
    body.dataset.progress = progress;
    const current = [open, checkbox.checked, toggle.checked, progress].map(Number).join("");
    for (const picture of pictures) picture.hidden = picture.dataset.state !== current;
  }}
  dialog?.addEventListener("click", () => dialog.remove());
  addEventListener("click", show);
  setInterval(() => {{
    if (!dialog?.isConnected && checkbox.checked && toggle.checked && progress < 3) progress++;
    show();
  }}, {milliseconds});
  show();
</script>
"""
_CONTROLS = {
    "dialog": '<button aria-label="Close the dialog" {}></button>',
    "checkbox": '<input type="checkbox" aria-label="Accept the terms" {}>',
    "switch": '<input type="checkbox" role="switch" aria-label="Turn on sync" {}>',
}


def page_html(screen: Screen, step_seconds: float = 0.3) -> str:
    """A whole page that starts as `screen`: a picture of each state it can reach, under transparent controls.

    Once the dialog is closed, the terms are accepted and sync is on, the upload advances every `step_seconds`.
    """
    both = (False, True)
    states = [
        replace(screen, dialog=False, checkbox=checkbox, switch=switch, progress=progress)
        for checkbox, switch, progress in product(both, both, range(screen.progress, 4))
    ]
    controls = []
    for name, (x, y, width, height) in screen.targets().items():
        place = f'id="{name}" style="opacity: 0; left: {x}px; top: {y}px; width: {width}px; height: {height}px"'
        controls.append(_CONTROLS[name].format(place + " checked" * (name != "dialog" and getattr(screen, name))))
    return _PAGE.format(
        pictures="\n".join(map(_picture, dict.fromkeys([screen, *states]))),
        controls="\n".join(controls),
        progress=screen.progress,
        milliseconds=round(1000 * step_seconds),
    )


def _picture(screen: Screen) -> str:
    file = io.BytesIO()
    screen.draw().save(file, "PNG", compress_level=1)
    state = f"{screen.dialog:d}{screen.checkbox:d}{screen.switch:d}{screen.progress}"
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img alt="" decoding="sync" data-state="{state}" src="{source}">'
