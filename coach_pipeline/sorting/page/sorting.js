// The view of one photo, which a key sorts.
import { describeAnswer, keyed, kindButtons, note, oddMarks, row, viewerOf } from "./controls.js";
import { html } from "./elements.js";
import { act, answer, get, pictureOf, session, unsaved } from "./session.js";

export class SortView {
  // `chosen` is a photo to show before those that wait.
  constructor(element, chosen, open) {
    Object.assign(this, { element, chosen, open, photo: null });
  }

  // A photo stays until it is answered, however the order changes meanwhile.
  update() {
    const waiting = session.state.next.filter((photo) => !unsaved.has(photo.sha256));
    waiting.forEach((photo) => pictureOf(photo));
    const following = waiting.find((photo) => photo.sha256 !== this.photo?.sha256);
    if (this.photo && following) this.prepare(following);
    if (this.photo) return;
    const isInOrder = !this.chosen;
    this.photo = this.chosen ?? waiting[0];
    this.chosen = null;
    if (this.photo) this.show(this.photo, isInOrder);
    else this.element.replaceChildren(html("p", {}, this.whyEmpty()));
  }

  // Have the browser decode a photo before its turn.
  prepare(photo) {
    if (this.prepared?.sha256 === photo.sha256) return this.prepared.shown;
    const shown = viewerOf(photo, []);
    shown.then(({ viewer }) => viewer.image.decode()).catch(() => {});
    this.prepared = { sha256: photo.sha256, shown };
    return shown;
  }

  whyEmpty() {
    const { failure, is_whole: isWhole, waiting } = session.state;
    if (failure) return `The photos cannot be read. ${failure}`;
    if (waiting > unsaved.size) return "Saving.";
    return isWhole ? "Every photo has an answer." : "Looking at the photos. The first comes in a few seconds.";
  }

  async show(photo, isInOrder) {
    // No key may answer for a photo that is not on the screen yet.
    this.element.inert = true;
    this.element.querySelectorAll("[data-key]").forEach((one) => delete one.dataset.key);
    const send = (request) => {
      if (this.photo !== photo) return;
      this.photo = null;
      request();
    };
    const give = (kind, outlines) => send(() => answer([photo], { kind, outlines, is_in_order: isInOrder }));
    const drop = photo.mark
      ? keyed("X", "Reject the mark", () => send(() => act("reject-mark", { sha256: photo.sha256 }, undefined, [photo])))
      : keyed("X", "Leave out", () => give(null));
    const shown = await this.prepare(photo).catch((error) => ({ error }));
    this.prepared = null;
    shown.viewer?.showMarks(oddMarks(photo));
    this.element.inert = false;
    if (this.isClosed || this.photo !== photo) return;

    const answers = row(...(shown.error ? [] : kindButtons(give)), drop);
    if (photo.answer?.verdict === "faulty") answers.append(keyed("O", "Outline", () => this.open("#outline", photo)));
    const caption = html("p", { className: "caption" }, html("b", { id: "name" }, photo.name), ` ${describeAnswer(photo)}`);
    const picture = shown.viewer?.element ?? html("p", { className: "warning" }, shown.error.message);
    this.element.replaceChildren(picture, caption, html("div", { className: "row spread" }, answers, row(...shown.buttons ?? [])));
    if (shown.error) return;
    if (photo.mark) offerMark(photo.mark, caption, answers, give);
    if (session.state.version) offerModel(photo, shown.viewer, caption, answers, give).catch((error) => caption.append(note(error.message)));
  }
}

function offerMark({ verdict, by }, caption, answers, give) {
  const { good, unnamed } = session.state.kinds;
  const kind = verdict === "ok" ? good.length === 1 && good[0] : unnamed;
  caption.append(`${by} marked it as ${verdict === "ok" ? "good" : "faulty"}. `, kind ? "" : "Give its class. ");
  if (kind) answers.append(keyed("Enter", "Accept the mark", () => give(kind)));
}

// Show the live model's verdict. Unless a mark disputes that, one key accepts its labels.
async function offerModel(photo, viewer, caption, answers, give) {
  const found = await get("suggestion", { sha256: photo.sha256 });
  if (!found) return;
  const marks = [...found.outlines, ...found.boxes.map((box) => ({ box }))];
  if (marks.length) viewer.showMarks(marks.map((mark) => ({ ...mark, rejects: true })));
  caption.append(`The live model says ${found.verdict}. ${found.reason}`);
  const kinds = found.outlines.length ? [...new Set(found.outlines.map((one) => one.kind))] : [found.kind];
  if (found.kind && !photo.mark) answers.append(keyed("Enter", `Accept: ${kinds.join(", ")}`, () => give(found.kind, found.outlines)));
}
