// The operator's page: the station's health, the last part, this shift, and the other tabs.
import { address, ask, button, byId, html, pause, render, repeat } from "./elements.js";
import { clock, lastPart, listed, openPart, plant } from "./part.js";

const STATUS_SECONDS = 0.4;
const SHIFT_SECONDS = 2;
const LOST_SECONDS = 3;
const PICTURE_SECONDS = 0.4; // How long a verdict waits for its picture, so that it does not flicker.
const TOP_DEFECTS = 5;
const LATEST_REJECTS = 6;
const LOST = "No connection to the station. Check that it runs, and the network.";

const count = (number) => number.toLocaleString();
const percent = (share) => (share === null ? "-" : `${(100 * share).toFixed(1)}%`);
const fieldsOf = (form) => Object.fromEntries(new FormData(form));

let heardAt = Date.now();
let touchedAt = 0;
let lastKey;
const isTouched = () => Date.now() - touchedAt < 700; // What is being tapped must not move.

function showHealth(kind, text) {
  for (const id of ["health", "health-in-dialog"]) {
    byId(id).className = kind;
    render(byId(id), text, () => [text]);
  }
}

function noticeLoss() {
  const isLost = Date.now() - heardAt > 1000 * LOST_SECONDS;
  document.body.classList.toggle("lost", isLost);
  if (!isLost) return;
  showHealth("nok", LOST);
  showAlarms([]);
}

async function refreshStatus() {
  const { name, job, versions, timezone, alarms, check, last } = await ask("status", {}, { seconds: LOST_SECONDS });
  heardAt = Date.now();
  plant.timeZone = timezone;
  noticeLoss();
  const models = versions.map(([model, version]) => (version ? `${model}, version ${version}` : model));
  byId("title").textContent = document.title = job === null ? models[0] : `${name}, job ${job}`;
  byId("models").textContent = job === null ? "" : [...new Set(models)].join("; ");
  const fresh = alarms.filter((alarm) => !alarm.acknowledged);
  if (alarms.some((alarm) => alarm.stops_parts)) showHealth("nok", "Stopped: parts cannot be judged.");
  else if (fresh.length) showHealth("error", `Needs attention: ${fresh.length} alarm${fresh.length > 1 ? "s" : ""}.`);
  else if (alarms.length) showHealth("", "Running, with an acknowledged alarm.");
  else if (!versions.length) showHealth("", `Loading job ${job}.`);
  else showHealth("ok", last ? "The station is well." : "The station is ready, and waits for a part.");
  showAlarms(alarms);
  showCheck(check);
  if (last) await showLast(last);
}

function showAlarms(alarms) {
  render(byId("alarms"), alarms.map(({ key, acknowledged }) => [key, acknowledged]), () =>
    alarms.map(({ key, stops_parts: stops, acknowledged }) =>
      html("div", { className: acknowledged ? "acknowledged" : stops ? "stops" : "" }, html("span", {}),
        !acknowledged && button("Acknowledge", () => ask("acknowledge", { key }, { method: "POST" })))));
  alarms.forEach(({ time, message }, place) => {
    const text = `Since ${clock(time, false)}. ${message}`;
    render(byId("alarms").children[place].firstChild, text, () => [text]);
  });
}

function showCheck({ next, number, samples, last }) {
  byId("prompt").hidden = !next;
  byId("prompt").firstElementChild.textContent = `Sample ${number} of ${samples}: run a ${next?.toUpperCase()} part.`;
  render(byId("outcome"), last, () => [last && html("div", { className: `outcome ${last.passed ? "ok" : "nok"}` },
    html("h2", {}, `The last check ${last.passed ? "passed" : "failed"}`), `At ${clock(last.time, false)}. ${last.message}`)]);
}

async function showLast(part) {
  const key = `${part.time} ${part.part_id} ${part.verdict}`;
  if (key === lastKey || byId("line").hidden || document.hidden) return;
  lastKey = key;
  const { elements, shown } = lastPart(part);
  await Promise.race([shown, pause(PICTURE_SECONDS)]);
  while (isTouched()) await pause(0.1);
  byId("last").replaceChildren(...elements, html("div", { className: "row" }, button("Open this part", () => openPart(part))));
  byId("last").querySelector(".views").onclick = () => openPart(part);
}

async function refreshShift() {
  if (byId("line").hidden || document.hidden) return;
  try {
    showShift(await ask("shift"));
    const { parts } = await ask("parts", { verdict: "nok" });
    const rejects = parts.filter((part) => !part.purpose).slice(0, LATEST_REJECTS);
    if (!isTouched()) render(byId("rejects"), rejects, () => (rejects.length ? rejects.map(listed) : ["None."]));
  } catch (error) {
    byId("shift").textContent = `This shift's counts are old. ${error.message}`;
  }
}

function showShift({ start, end, parts, rejected: nok, errors, defects, chart, shadow, ...rates }) {
  byId("shift").textContent = `This shift, ${start.slice(11, 16)} to ${end.slice(11, 16)}`;
  const figures = { parts: count(parts), yield: percent(rates.yield), rejected: count(nok), errors: count(errors) };
  for (const [id, text] of Object.entries(figures)) byId(id).textContent = text;
  byId("chart").src = `data:image/svg+xml,${encodeURIComponent(chart)}`;
  const rows = defects.slice(0, TOP_DEFECTS).map((one) => html("tr", {},
    html("td", {}, one.class), html("td", {}, count(one.parts)),
    html("td", {}, html("div", { className: "bar" }, html("i", { style: `width: ${percent(one.parts / nok)}` })))));
  byId("defects").replaceChildren(...(rows.length ? rows : [html("tr", {}, html("td", {}, "None."))]));
  byId("classes").replaceChildren(...defects.map((one) => html("option", { value: one.class })));
  const latest = shadow.filter((pair, place) => shadow.findIndex(({ name }) => name === pair.name) === place);
  byId("shadow").hidden = byId("only-disagreements").hidden = !latest.length;
  byId("candidates").replaceChildren(...latest.map((one) => html("p", {},
    `Run ${one.run} of ${one.name}, until ${clock(one.time, false)}: it agreed on ${count(one.same + one.other_reason)} images. `,
    html("b", {}, `It would pass ${count(one.would_pass)} that were not passed, and reject ${count(one.would_reject)} that were. `),
    one.skipped && `There was no time for ${count(one.skipped)}.`)));
}

let searches = 0;
async function find(before = "") {
  const own = ++searches;
  byId("more").hidden = true;
  if (!before) byId("found").replaceChildren();
  try {
    const { parts, has_more: hasMore, note } = await ask("parts", { ...fieldsOf(byId("search")), before });
    if (own !== searches) return;
    byId("found").append(...parts.map(listed));
    byId("search-note").textContent = `${byId("found").firstChild ? "The newest come first." : "No part was found."} ${note}`;
    Object.assign(byId("more"), { hidden: !hasMore, onclick: () => find(Math.min(...parts.map(({ id }) => id))) });
  } catch (error) {
    byId("search-note").textContent = error.message;
  }
}

async function tryImages(files) {
  location.hash = "samples";
  for (const file of [...files]) {
    const answer = await ask("inspect", { part_id: file.name, by_hand: true }, { method: "POST", body: file })
      .catch((error) => ({ verdict: "error", reason: error.message }));
    const open = async () => {
      const { parts } = await ask("parts", { part_id: file.name });
      openPart(await ask("part", { id: parts.find(({ time }) => time === answer.time).id }));
    };
    byId("tries").prepend(html("button", { type: "button", className: answer.verdict, onclick: open, disabled: !answer.logged },
      html("strong", {}, answer.verdict.toUpperCase()), html("span", {}, file.name, html("small", {}, answer.reason))));
  }
}

function showTab() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    document.querySelector(`[data-tab="${link.hash}"]`).hidden = link !== current;
  }
  if (current.hash === "#find-parts") find();
}

function onSubmit(id, work) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    work(fieldsOf(byId(id)), event.submitter);
  };
}

onSubmit("search", () => find());
onSubmit("report", (fields, submitter) => { location.href = address("report", { ...fields, format: submitter.value }); });
onSubmit("check", (fields) => ask("check", fields, { method: "POST" }).then(showCheck, (error) => alert(error.message)));
byId("cancel").onclick = () => ask("check", {}, { method: "DELETE" }).then(showCheck);
byId("close").onclick = () => byId("dialog").close();
byId("disagree").onclick = () => {
  byId("search").reset();
  byId("search").disagreements.value = "true";
};
byId("drop").control.onchange = ({ target }) => tryImages(target.files).then(() => { target.value = ""; });
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  tryImages(event.dataTransfer.files);
};
for (const id of ["last", "rejects"]) byId(id).onpointerdown = () => { touchedAt = Date.now(); };
document.onvisibilitychange = noticeLoss; // A phone that wakes must not show an old verdict.
window.onhashchange = showTab;

setInterval(noticeLoss, 500);
await refreshStatus().catch(() => {}); // First, for the plant's time zone.
showTab();
repeat(refreshStatus, STATUS_SECONDS);
repeat(refreshShift, SHIFT_SECONDS);
ask("part").then((part) => lastKey ?? showLast(part), () => {}); // From before the server started.
