// The view of the photos that have an answer. A click on one opens it, to answer again.
import { count, note, row, tile } from "./controls.js";
import { button, html } from "./elements.js";
import { complain, get, session } from "./session.js";

const TITLES = { faulty: "Faulty", good: "Good", "by-model": "Called good by the model", "left-out": "Left out" };

export class SortedView {
  constructor(element, _, open) {
    Object.assign(this, { element, open, verdict: "faulty" });
  }

  update() {
    const key = JSON.stringify([this.verdict, session.state.counts]);
    if (key === this.key) return;
    this.key = key;
    const filters = Object.entries(TITLES).map(([verdict, title]) => {
      const choose = () => Object.assign(this, { verdict }).update();
      return Object.assign(button(`${title}: ${count(session.state.counts[verdict] ?? 0)}`, choose), { ariaPressed: verdict === this.verdict });
    });
    const tiles = html("div", { className: "tiles" });
    const more = button("Show more", () => this.load(tiles, more));
    this.element.replaceChildren(row(...filters), note("Click a photo to change its answer."), tiles, row(more));
    this.load(tiles, more);
  }

  async load(tiles, more) {
    more.hidden = true;
    try {
      const { photos, total } = await get("photos", { verdict: this.verdict, start: tiles.children.length });
      tiles.append(...photos.map((photo) => tile(photo, () => this.open("#sort", photo))));
      more.hidden = tiles.children.length >= total;
    } catch (error) {
      complain(error);
    }
  }
}
