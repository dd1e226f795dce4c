// Buttons with keys, and the parts that several views show.
import { html } from "./elements.js";
import { needsFullPicture, pictureOf, session } from "./session.js";
import { Viewer } from "./viewer.js";

const TILE_SIDE = 1024;
const FULL_SIDE = 8192;
const LEAST_DETAIL = 0.15; // Of the photo's longer side.

export const count = (number) => number.toLocaleString("en");
export const note = (...children) => html("p", { className: "note" }, ...children);
export const row = (...children) => html("div", { className: "row" }, ...children);

// Return a button that a key presses too.
export function keyed(key, text, onclick, className = "") {
  const element = html("button", { type: "button", onclick, className }, key && html("kbd", {}, key), text);
  if (key) element.dataset.key = key.toLowerCase();
  return element;
}

export function pressKey(event) {
  if (event.target.matches("input, select") || event.altKey || event.repeat) return;
  const withControl = event.ctrlKey || event.metaKey;
  const key = withControl ? { z: "u" }[event.key] : event.key.toLowerCase();
  // Enter belongs to a button that was reached with Tab.
  if (key === "enter" && event.target.matches("button:not(.tile), a")) return;
  const element = [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key);
  if (!element) return;
  event.preventDefault();
  element.click();
}

// Return a button for each class. `give` takes its name.
export function kindButtons(give) {
  const { good, faulty, unnamed } = session.state.kinds;
  const named = [...faulty.filter((name) => name !== unnamed), ...good.slice(1)];
  function giveNew() {
    const name = prompt("What is this kind of defect called?");
    if (name?.trim()) give(name);
  }
  return [
    good[0] && keyed("G", "Good", () => give(good[0]), "ok"),
    unnamed && keyed("F", "Faulty", () => give(unnamed), "nok"),
    ...named.map((name, place) => keyed(place < 9 && `${place + 1}`, name, () => give(name), good.includes(name) ? "ok" : "nok")),
    keyed("N", "New kind", giveNew),
  ];
}

export const oddMarks = (photo) => (photo.odd_box ? [{ box: photo.odd_box, rejects: true }] : []);

// Return a viewer of the photo, and its buttons.
export async function viewerOf(photo, marks) {
  const viewer = new Viewer(await pictureOf(photo), marks);
  viewer.controls();
  viewer.onzoom = async () => {
    viewer.onzoom = null;
    if (needsFullPicture(photo)) viewer.showPicture((await pictureOf(photo, FULL_SIDE)).blob);
  };
  const buttons = [
    keyed("Z", "Zoom", () => viewer.zoomIn()),
    keyed("0", "Whole", () => viewer.zoomBy(1 / viewer.zoom)),
    keyed("H", "Hide marks", () => viewer.element.classList.toggle("plain")),
  ];
  return { viewer, buttons };
}

export function describeAnswer({ answer }) {
  if (!answer) return "";
  const said = answer.verdict === "left-out" ? "Left out" : answer.kinds.join(", ") || "good";
  const giver = answer.verdict === "by-model" ? "the model" : answer.user;
  return `${said}${answer.is_outlined ? ", outlined" : ""}, by ${giver}.`;
}

// Return a button with the whole photo, and its oddest place enlarged.
export function tile(photo, onclick) {
  const element = html("button", { type: "button", className: "tile", title: photo.name, onclick });
  const caption = html("small", {}, `${photo.name} ${describeAnswer(photo)}`);
  element.append(caption);
  pictureOf(photo, TILE_SIDE).then((picture) => {
    const side = Math.max(photo.width, photo.height);
    const whole = new Viewer(picture, oddMarks(photo));
    caption.before(whole.element);
    if (!photo.odd_box) return;
    const detail = new Viewer(picture, []);
    const [left, top, right, bottom] = photo.odd_box;
    const length = Math.max(1.3 * (right - left), 1.3 * (bottom - top), LEAST_DETAIL * side);
    detail.element.firstChild.setAttribute("viewBox", [(left + right - length) / 2, (top + bottom - length) / 2, length, length].join(" "));
    caption.before(detail.element);
  }, (error) => caption.append(` ${error.message}`));
  return element;
}
