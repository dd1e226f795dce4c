"use strict";
// Names reach the page only as text nodes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const [MISS, FALSE_ALARM, WRONG_CLASS, LOOSE_BOX, RIGHT, CROWDED] = data.kinds.keys();
const KIND_COLOURS = ["#FFD60A", "#E5484D", "#B45BCF", "#0091FF", "#009E73"];
const CURVE_COLOURS = { precision: "#0072B2", recall: "#D55E00", F1: "#009E73" };
const PAGE = 6;
const thresholds = data.classes.map((c) => c.stored);
const byId = (id) => document.getElementById(id);
let shown = PAGE;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const percent = (share) => (Number.isNaN(share) ? "not measurable" : `${(100 * share).toFixed(1)}%`);

function measures(item, threshold) {
  let right = 0, wrong = 0;
  for (const [step, hits, misses] of item.counts) {
    if (step >= threshold) { right += hits; wrong += misses; }
  }
  const objects = item.objects || NaN;
  return {
    right, wrong,
    precision: right / (right + wrong),
    recall: right / objects,
    F1: (2 * right) / (right + wrong + objects),
  };
}

function plot(item, marker) {
  const x = (share) => 8 + 304 * share, y = (share) => 130 - 110 * share;
  const points = Array.from({ length: 101 }, (_, n) => measures(item, (n * data.steps) / 100));
  const lines = Object.entries(CURVE_COLOURS).flatMap(([name, colour], index) => [
    svg("text", { x: 8 + 70 * index, y: 12, style: `fill: ${colour}` }, name),
    svg("polyline", {
      fill: "none", stroke: colour, "stroke-width": 2,
      points: points.flatMap((p, n) => (Number.isNaN(p[name]) ? [] : [x(n / 100), y(p[name])])),
    }),
  ]);
  const grid = [0, 0.5, 1].flatMap((share) => [
    svg("path", { d: `M8 ${y(share)}H312`, stroke: "#e1e4e8" }),
    svg("text", { x: 312, y: y(share) - 3, "text-anchor": "end" }, `${100 * share}%`),
  ]);
  return svg("svg", { class: "plot", viewBox: "0 0 320 136" }, ...grid, ...lines, marker);
}

function classCard(item, label) {
  const slider = html("input", {
    type: "range", min: 0, max: data.steps, "aria-label": `Threshold of ${item.name}`,
  });
  const marker = svg("path", { stroke: "#1c2128", "stroke-dasharray": 3 });
  const [value, shares, counts] = [html("span"), html("p"), html("p", { class: "counts" })];
  item.update = () => {
    const m = measures(item, (slider.value = thresholds[label]));
    marker.setAttribute("d", `M${8 + (304 * thresholds[label]) / data.steps} 20V130`);
    value.textContent = ` at ${(thresholds[label] / data.steps).toFixed(3)}`;
    shares.textContent = Object.keys(CURVE_COLOURS).map((n) => `${n} ${percent(m[n])}`).join(", ");
    counts.textContent = `${m.right} of ${item.objects} found, and ${m.wrong} wrong`;
  };
  slider.addEventListener("input", () => {
    thresholds[label] = Number(slider.value);
    item.update();
    updateImages();
  });
  item.update();
  const stored = `Stored: ${item.stored / data.steps}. ${item.reason}`;
  return html("div", { class: "card" }, html("strong", {}, item.name), value, plot(item, marker),
    slider, shares, counts, html("p", { class: "note" }, stored));
}

function updateInspector() {
  const isRejected = ([, labels, steps, miscounts]) =>
    miscounts === 1 || labels.some((label, n) => steps[n] >= thresholds[label]);
  for (const [id, faulty] of [["passed", 1], ["rejected", 0]]) {
    const parts = data.parts.filter((part) => part[0] === faulty);
    const count = parts.filter((part) => isRejected(part) === !faulty).length;
    byId(id).textContent = `${count} of ${parts.length}`;
  }
}

// As ErrorAnalysis.outcomes in mistakes.py.
function outcomes(image) {
  const left = new Set([...image.truth.keys()].filter((place) => !image.truth[place][1]));
  const found = image.found
    .filter(([label, step, kind]) => step >= thresholds[label] && kind !== CROWDED)
    .sort((a, b) => (a[2] !== RIGHT) - (b[2] !== RIGHT))
    .map(([label, step, kind, place, ...box]) => {
      const truth = left.delete(place) ? image.truth[place] : null;
      const labels = truth ? [label, truth[0]] : [label];
      return { kind: truth ? kind : FALSE_ALARM, labels, box, score: step / data.steps };
    });
  const missed = [...left].map((place) => image.truth[place]);
  return [...found, ...missed.map(([label, , ...box]) => ({ kind: MISS, labels: [label], box }))];
}

function imageCard({ image, all, wanted }) {
  const boxes = [];
  const rect = ([x, y, width, height], stroke, weight, title) => {
    boxes.push({ x, y, width, height, title });
    return svg("rect",
      { x, y, width: Math.max(width, 0), height: Math.max(height, 0), stroke, "stroke-width": weight });
  };
  const chosen = html("p", { class: "chosen", role: "status" });
  // By a tap as well as by a mouse, and with some slack, as a finger is wide.
  const nameBoxesAt = ({ currentTarget, clientX, clientY }) => {
    const toImage = currentTarget.getScreenCTM().inverse(), slack = 10 * toImage.a;
    const at = new DOMPoint(clientX, clientY).matrixTransform(toImage);
    const isIn = (value, start, length) => value > start - slack && value < start + length + slack;
    const titles = boxes.filter((b) => isIn(at.x, b.x, b.width) && isIn(at.y, b.y, b.height)).map((b) => b.title);
    chosen.textContent = [...new Set(titles)].join("; ");
  };
  const describe = ({ kind, labels, score }) =>
    `${data.kinds[kind]}: ${data.classes[labels[0]].name} ${score ?? ""}`;
  const [width, height] = image.size;
  const summary = data.kinds
    .map((name, kind) => [name, all.filter((outcome) => outcome.kind === kind).length])
    .filter(([, count]) => count).map(([name, count]) => `${name} ${count}`).join(", ");
  const picture =
    svg("svg", { viewBox: `0 0 ${width} ${height}`, style: "max-height: 30rem" },
      svg("image", { href: image.picture, width, height, preserveAspectRatio: "none" }),
      ...image.truth.map(([label, , ...box]) => rect(box, "#fff", 1, `label: ${data.classes[label].name}`)),
      ...all.filter((o) => o.kind === RIGHT).map((o) => rect(o.box, KIND_COLOURS[RIGHT], 1, describe(o))),
      ...wanted.map((o) => rect(o.box, KIND_COLOURS[o.kind], 2.5, describe(o))));
  for (const event of ["click", "mousemove"]) picture.addEventListener(event, nameBoxesAt);
  return html("figure", { class: "card" }, picture,
    html("figcaption", {}, summary, html("small", {}, image.name), chosen));
}

function updateImages() {
  updateInspector();
  const [label, kind] = ["class-filter", "kind-filter"].map((id) => byId(id).value);
  const isWanted = (outcome) => outcome.kind !== RIGHT
    && (!label || outcome.labels.includes(Number(label))) && (!kind || outcome.kind === Number(kind));
  const cards = data.gallery
    .map((image) => { const all = outcomes(image); return { image, all, wanted: all.filter(isWanted) }; })
    .filter((card) => card.wanted.length)
    .sort((a, b) => b.wanted.length - a.wanted.length);
  byId("gallery").replaceChildren(...cards.slice(0, shown).map(imageCard));
  byId("gallery-count").textContent =
    `${cards.length} of the ${data.gallery.length} images in this file have such a mistake.`;
  byId("more").hidden = cards.length <= shown;
}

byId("classes").append(...data.classes.map(classCard));
byId("class-filter").append(...data.classes.map((c, label) => html("option", { value: label }, c.name)));
byId("kind-filter").append(...[MISS, FALSE_ALARM, WRONG_CLASS, LOOSE_BOX].map(
  (kind) => html("option", { value: kind }, data.kinds[kind])));
byId("legend").append(
  ...KIND_COLOURS.map((colour, kind) => html("span", { style: `border-color: ${colour}` }, data.kinds[kind])),
  "Labels are white. Tap or point at a box for its class.");
for (const id of ["class-filter", "kind-filter"]) byId(id).addEventListener("change", updateImages);
byId("more").addEventListener("click", () => { shown += 3 * PAGE; updateImages(); });
byId("reset").addEventListener("click", () => {
  data.classes.forEach((item, label) => { thresholds[label] = item.stored; item.update(); });
  updateImages();
});
updateImages();
