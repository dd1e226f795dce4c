// The view in which a faulty photo's outlines are accepted, rejected, or made better by clicks.
import { keyed, note, row, viewerOf } from "./controls.js";
import { button, html, svg } from "./elements.js";
import { answer, complain, get, post, session, unsaved } from "./session.js";

const DRAGGED = 5; // Pixels of the screen, from which a click is a drag.
const HELP = "Click a defect to outline it. Then click outside the outline to add that place, or inside it to take that place away.";

export class OutlineView {
  constructor(element, chosen) {
    Object.assign(this, { element, chosen, photo: null, note: note() });
  }

  update() {
    this.note.textContent = session.state.outline_note ?? HELP;
    if (this.photo) return;
    this.photo = this.chosen ?? session.state.next_to_outline.find((photo) => !unsaved.has(photo.sha256));
    this.chosen = null;
    const isDone = !session.state.to_outline;
    this.element.replaceChildren(html("p", {}, isDone && !this.photo ? "No faulty photo waits for an outline." : "Looking for the defect."));
    if (this.photo) this.show(this.photo).catch(complain);
  }

  async show(photo) {
    const proposed = await get("outlines", { sha256: photo.sha256 }).catch((error) => complain(error) ?? []);
    const { viewer, buttons } = await viewerOf(photo, []);
    if (this.isClosed) return;
    const editor = new Editor(photo, viewer, proposed);
    const send = async (accepts) => {
      await editor.working;
      const outlines = accepts ? editor.outlines.map(({ id, kind }) => ({ id, kind })) : [];
      if (this.photo !== photo) return;
      if (accepts && !outlines.length) return complain(new Error("There is no outline to accept. Click the defect."));
      this.photo = null;
      answer([photo], { kind: editor.kind, outlines, is_outline_rejected: !accepts });
    };
    const answers = row(
      keyed("Enter", "Accept", () => send(true), "ok"),
      keyed("X", "Reject", () => send(false)),
      keyed("A", "Another defect", () => editor.beginAnother()),
      keyed("Backspace", "Undo the click", () => editor.undoClick()));
    const caption = row(html("b", { id: "name" }, photo.name), editor.list);
    this.element.replaceChildren(viewer.element, caption, html("div", { className: "row spread" }, answers, row(...buttons)), this.note);
  }
}

// One photo's outlines. The last of them takes further clicks, if it has had one.
class Editor {
  constructor(photo, viewer, proposed) {
    Object.assign(this, { photo, viewer, kind: photo.answer.kinds[0], earlier: [], working: Promise.resolve(), list: row() });
    const kindOf = (outline) => outline.kind ?? this.kind;
    this.outlines = proposed.map((outline) => ({ ...outline, kind: kindOf(outline) }));
    const { element } = viewer;
    element.classList.add("clickable");
    element.ondblclick = null;
    element.onpointerdown = (event) => { this.pressed = event; };
    element.onclick = (event) => {
      if (Math.hypot(event.clientX - this.pressed.clientX, event.clientY - this.pressed.clientY) > DRAGGED) return;
      const [x, y] = viewer.pixelAt(event);
      if (x < 0 || y < 0 || x >= photo.width || y >= photo.height) return;
      this.working = this.working.then(() => this.click(x, y)).catch(complain);
    };
    this.draw();
  }

  async click(x, y) {
    const last = this.outlines.at(-1);
    const clicks = last?.clicks ? [...last.clicks, [x, y, !holds(last, x, y)]] : [[x, y, true]];
    const zoom = last?.clicks ? last.zoom : this.viewer.zoom;
    const found = await post("outlines", { sha256: this.photo.sha256 }, { clicks, zoom });
    // A first click replaces the heat map's guess, and any outline that it is on.
    const replaced = last?.clicks ? [last] : this.outlines.filter((one) => one.is_guess || holds(one, x, y));
    const kept = this.outlines.filter((one) => !replaced.includes(one));
    this.change([...kept, { ...found, kind: replaced[0]?.kind ?? this.kind, clicks, zoom }]);
  }

  beginAnother() {
    this.change(this.outlines.map((one) => ({ ...one, clicks: null, is_guess: false })));
  }

  undoClick() {
    this.outlines = this.earlier.pop() ?? this.outlines;
    this.draw();
  }

  change(outlines) {
    this.earlier.push(this.outlines);
    this.outlines = outlines;
    this.draw();
  }

  draw() {
    const { viewer } = this;
    viewer.showMarks(this.outlines.map((one) => ({ ...one, rejects: true })));
    const radius = viewer.side / 400 / viewer.zoom;
    for (const [x, y, isDefect] of this.outlines.at(-1)?.clicks ?? []) {
      viewer.boxes.append(svg("circle", { cx: x + 0.5, cy: y + 0.5, r: radius, class: isDefect ? "ok" : "nok" }));
    }
    this.list.replaceChildren(...this.outlines.map((one) => this.entryOf(one)));
  }

  // Return an outline's kind and the button that removes it. Pointing at them shows it alone.
  entryOf(outline) {
    const names = [...new Set([...session.state.kinds.faulty, outline.kind])];
    const options = names.map((name) => new Option(name, name, false, name === outline.kind));
    const kind = html("select", { ariaLabel: "The outline's kind" }, ...options);
    kind.onchange = () => {
      outline.kind = kind.value;
      kind.blur();
    };
    const remove = button("Remove", () => this.change(this.outlines.filter((one) => one !== outline)));
    const show = (outlines) => () => this.viewer.showMarks(outlines.map((one) => ({ ...one, rejects: true })));
    return html("span", { onpointerenter: show([outline]), onpointerleave: show(this.outlines) }, kind, " ", remove);
  }
}

function holds({ box: [left, top, right, bottom], polygons }, x, y) {
  if (!polygons.length) return x >= left && x < right && y >= top && y < bottom;
  const path = new Path2D(polygons.map((corners) => `M${corners.join(" ")}z`).join(""));
  return new OffscreenCanvas(1, 1).getContext("2d").isPointInPath(path, x + 0.5, y + 0.5);
}
