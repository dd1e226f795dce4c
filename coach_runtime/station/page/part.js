// How a part is shown: as the last verdict, in a list, and on its own.
import { ask, button, byId, html, svg } from "./elements.js";
import { loadPicture, Viewer } from "./viewer.js";

// Each verdict has a word and a shape, so that nobody depends on its colour.
const VERDICTS = {
  ok: { word: "OK", meaning: "Passed", shape: "M3 13l6 6L21 5" },
  nok: { word: "NOK", meaning: "Rejected", shape: "M4 4l16 16M20 4L4 20" },
  error: { word: "ERROR", meaning: "Not judged. Do not pass it.", shape: "M12 3v11M12 20.5v.5" },
};
const PURPOSES = { try: "tried by hand", sample: "a sample" };
const LAST_SIDE = 1200;
const LAST_DEFECTS = 3;

export const plant = { timeZone: undefined };

export function clock(time, withSeconds = true) {
  const day = (moment) => moment.toLocaleDateString([], plant);
  const moment = new Date(time);
  const style = { ...plant, hourCycle: "h23", timeStyle: withSeconds ? "medium" : "short" };
  const hours = moment.toLocaleTimeString([], style);
  return day(moment) === day(new Date()) ? hours : `${day(moment)} ${hours}`;
}

const circumstances = (part) =>
  [clock(part.time), part.job && `job ${part.job}`, part.lot && `lot ${part.lot}`, PURPOSES[part.purpose]]
    .filter(Boolean).join(", ");

function verdictOf(part) {
  const { word, meaning, shape } = VERDICTS[part.verdict];
  const headline = part.verdict === "nok" && part.label ? `${meaning}: ${part.label}` : meaning;
  return html("div", { className: `verdict ${part.verdict}` },
    html("strong", {}, svg("svg", { viewBox: "0 0 24 24" }, svg("path", { d: shape })), word),
    html("div", {}, html("b", {}, headline), html("p", {}, part.part_id), html("p", {}, circumstances(part))));
}

function captionOf(view, most = Infinity) {
  const more = view.defects.length - Math.min(view.defects.length, most) + view.omitted;
  const lines = view.defects.slice(0, most).map(({ label, size, limit, rejects }) =>
    html("p", {}, html("b", {}, rejects ? `${label}: ` : `${label}, allowed: `), `${size} ${limit}`));
  return html("figcaption", {},
    view.view && html("p", {}, html("b", {}, `${view.view}: ${VERDICTS[view.verdict].word}`)),
    ...lines, more && html("p", {}, `And ${more} more.`));
}

// Return a figure at once, and a promise of the viewer that is then put into it.
function figureOf(view, side, most) {
  const figure = html("figure", {}, captionOf(view, most));
  const picture = view.image_sha256
    ? loadPicture("picture", { image_sha256: view.image_sha256, side })
    : Promise.reject(new Error("There is no image."));
  const shown = picture.then((loaded) => {
    const viewer = new Viewer(loaded, view.defects);
    figure.prepend(viewer.element);
    return viewer;
  }, (error) => figure.prepend(html("p", { className: "note" }, error.message)));
  return { figure, shown };
}

// Return the elements of the last verdict, and a promise that its pictures are in them.
export function lastPart(part) {
  const views = part.views.map((view) => figureOf(view, LAST_SIDE, LAST_DEFECTS));
  const isExplained = part.verdict === "ok" || part.views.some((view) => view.defects[0]?.rejects);
  const elements = [
    verdictOf(part),
    html("div", { className: "views" }, ...views.map((one) => one.figure)),
    (part.verdict === "error" || !isExplained) && html("p", { className: "warning" }, part.reason),
  ];
  return { elements: elements.filter(Boolean), shown: Promise.all(views.map((one) => one.shown)) };
}

export function listed(part) {
  const open = () => ask("part", { id: part.id }).then(openPart, (error) => alert(error.message));
  const title = [part.part_id ?? "No serial number", part.verdict === "nok" && part.label].filter(Boolean).join(": ");
  return html("button", { type: "button", className: part.verdict, onclick: open },
    html("strong", {}, VERDICTS[part.verdict].word), html("span", {}, title, html("small", {}, circumstances(part))));
}

export function openPart(part) {
  const figures = part.views.map((view) => {
    const { figure, shown } = figureOf(view, "");
    shown.then((viewer) => viewer?.element.after(
      html("div", { className: "row" }, ...viewer.controls()), view.verdict === "error" ? "" : marker(view)));
    figure.append(traceOf(part, view));
    return figure;
  });
  byId("part").replaceChildren(verdictOf(part), html("p", {}, part.reason), html("div", { className: "views" }, ...figures));
  byId("dialog").showModal();
  byId("dialog").scrollTo(0, 0);
}

// Return the row in which a view's verdict is marked as wrong, and unmarked.
function marker(view) {
  const row = html("div", { className: "row" });
  const image = { image_sha256: view.image_sha256 };
  const truths = { ok: "good", nok: "faulty" };
  const other = view.verdict === "ok" ? "nok" : "ok";
  const complain = (error) => row.append(html("span", { className: "warning" }, error.message));
  const change = (method, more) => () => ask("marks", { ...image, ...more }, { method }).then(show, complain);
  async function show() {
    const { verdict, by } = await ask("marks", image);
    if (verdict) row.replaceChildren(`Marked as ${truths[verdict]} by ${by}.`, button("Take the mark back", change("DELETE")));
    else row.replaceChildren(button(`Wrong: this is ${truths[other]}`, change("POST", { verdict: other })));
  }
  show().catch(complain);
  return row;
}

function traceOf(part, view) {
  const { model } = view;
  const other = part.disagreements?.find((one) => one.view === (view.view ?? ""));
  const listOf = (values) => Object.entries(values ?? {}).map(([name, value]) => `${name} ${JSON.stringify(value)}`).join(", ");
  const facts = {
    Candidate: other && `${VERDICTS[other.verdict].word}. ${other.reason}`,
    Reason: view.reason !== part.reason && view.reason,
    "Judged in": `${Math.round(part.milliseconds)} ms`,
    "PLC answered": part.acknowledged && clock(part.acknowledged),
    Model: model.name && [model.name, model.version && `version ${model.version}`, model.recipe, `run ${model.run}`].filter(Boolean).join(", "),
    "Model's hash": model.sha256,
    "Data's hash": model.data,
    Thresholds: listOf(model.thresholds),
    Rules: listOf(model.rules),
    "Image's hash": view.image_sha256,
  };
  const given = Object.entries(facts).filter(([, value]) => value);
  return html("dl", {}, ...given.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}
