// The view of photos that are alike, which one key sorts together.
import { keyed, kindButtons, note, row, tile } from "./controls.js";
import { html } from "./elements.js";
import { answer, complain, get, session } from "./session.js";

export class GroupsView {
  constructor(element) {
    Object.assign(this, { element, place: 0, groups: null });
  }

  update() {
    const mayHaveSome = this.groups?.length === 0 && this.done !== session.state.done;
    if (this.groups === null || mayHaveSome) this.load().catch(complain);
  }

  async load() {
    this.groups = undefined;
    this.done = session.state.done;
    const groups = await get("groups");
    if (this.isClosed) return;
    this.groups = groups;
    this.show();
  }

  show() {
    if (!this.groups.length) {
      const why = session.state.is_pile ? "No photos without an answer are much alike." : "Only unlabelled photos are grouped.";
      this.element.replaceChildren(html("p", {}, why));
      return;
    }
    const group = this.groups[this.place % this.groups.length];
    const tiles = group.map((photo) => {
      const element = tile(photo, () => { element.ariaPressed = element.ariaPressed !== "true"; });
      element.ariaPressed = true;
      return element;
    });
    const give = async (kind) => {
      const chosen = group.filter((_, place) => tiles[place].ariaPressed === "true");
      if (!chosen.length) return;
      this.element.replaceChildren(html("p", {}, "Saving."));
      await answer(chosen, { kind });
      this.load().catch(complain);
    };
    const next = () => {
      this.place += 1;
      this.show();
    };
    this.element.replaceChildren(
      row(...kindButtons(give), keyed("X", "Leave out", () => give(null)), keyed("S", "Next group", next)),
      note(`These ${group.length} photos are alike. Each has its oddest place enlarged. Click any that do not belong, then answer for the rest.`),
      html("div", { className: "tiles" }, ...tiles));
  }
}
