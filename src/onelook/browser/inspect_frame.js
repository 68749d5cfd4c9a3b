// Runs in one frame of the page, and tells what the accessibility tree cannot: which of the given boxes a click would
// reach, and the values of the password fields, so that they can be kept out of every label. It changes nothing.
(root, boxes) => {
  const document = root.ownerDocument;

  const passwordsIn = (scope) =>
    [...scope.querySelectorAll("*")].flatMap((element) => {
      if (element.shadowRoot) return passwordsIn(element.shadowRoot);
      return element.matches("input[type=password], input[autocomplete*=password]") ? [element.value] : [];
    });

  function topmostAt(x, y) {
    let element = document.elementFromPoint(x, y);
    while (element?.shadowRoot) {
      const inner = element.shadowRoot.elementFromPoint(x, y);
      if (!inner || inner === element) break;
      element = inner;
    }
    return element;
  }

  // The tree gives no handle on its elements, so one is recognised by its box, which the tree rounds.
  function fills(element, box) {
    const own = element.getBoundingClientRect();
    return ["x", "y", "width", "height"].every((side) => Math.abs(own[side] - box[side]) <= 1);
  }

  // `label` selects the <label> that takes the click, where a styled one is drawn over its checkbox.
  function reachAt(x, y, box) {
    for (let element = topmostAt(x, y); element; element = element.assignedSlot ?? element.parentElement ?? element.getRootNode().host) {
      if (fills(element, box)) return element.closest("[aria-hidden=true]") ? null : { editable: element.matches(":read-write"), label: null };
      if (element.control && fills(element.control, box)) {
        const label = element.htmlFor ? `xpath=ancestor::*[last()] >> label[for="${CSS.escape(element.htmlFor)}"]` : "xpath=ancestor::label[1]";
        return { editable: element.control.matches(":read-write"), label };
      }
    }
    return null;
  }

  // The corners are tried too, since a link that wraps over two lines need not cover the middle of its box.
  function reach(box) {
    const [left, right] = [Math.max(box.x, 0), Math.min(box.x + box.width, innerWidth)];
    const [top, bottom] = [Math.max(box.y, 0), Math.min(box.y + box.height, innerHeight)];
    if (left >= right || top >= bottom) return null;
    for (const [across, down] of [[0.5, 0.5], [0.02, 0.85], [0.98, 0.15], [0.02, 0.15], [0.98, 0.85]]) {
      const found = reachAt(left + across * (right - left), top + down * (bottom - top), box);
      if (found) return found;
    }
    return null;
  }

  return { passwords: passwordsIn(document), reach: boxes.map(reach) };
}
