// The page's frame: the choice of what to sort, the counts, and the tabs.
import { count, pressKey, row } from "./controls.js";
import { address, ask, button, byId, html, render, repeat } from "./elements.js";
import { callRestGood, FinishView } from "./finish.js";
import { GroupsView } from "./groups.js";
import { OutlineView } from "./outlining.js";
import { canUndo, complain, isSaving, poll, post, session, undo } from "./session.js";
import { SortedView } from "./sorted.js";
import { SortView } from "./sorting.js";

const VIEWS = { "#sort": SortView, "#groups": GroupsView, "#outline": OutlineView, "#sorted": SortedView, "#finish": FinishView };
let view;
let tab;

function show(wanted, photo) {
  tab = wanted in VIEWS ? wanted : "#sort";
  history.replaceState(null, "", tab);
  if (view) view.isClosed = true;
  byId("view").replaceChildren();
  view = new VIEWS[tab](byId("view"), photo, show);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === tab ? "page" : null;
  update();
}

function update() {
  if (!view) return;
  const { files, done, counts, waiting, unreadable, to_outline: toOutline, is_whole: isWhole } = session.state;
  const tally = [
    !isWhole && `Looked at ${count(done)} of ${count(files)}, so the order will still change`,
    `${count(waiting)} to sort`,
    `${count((counts.good ?? 0) + (counts["by-model"] ?? 0))} good`,
    `${count(counts.faulty ?? 0)} faulty`,
    unreadable && `${count(unreadable)} cannot be read: see Finish`,
  ];
  byId("counts").textContent = tally.filter(Boolean).join(" · ");
  byId("saved").textContent = isSaving() ? "Saving" : canUndo() ? "Saved" : "";
  byId("undo").disabled = !canUndo();
  document.querySelector('[href="#outline"]').textContent = toOutline ? `Outline ${count(toOutline)}` : "Outline";
  showAdvice();
  view.update();
}

function showAdvice() {
  const { is_rest_likely_good: isLikely, good_in_a_row: inARow, waiting, is_whole: isWhole, to_outline: toOutline, kinds } = session.state;
  const isSorting = ["#sort", "#groups"].includes(tab);
  const next = kinds.needs_outlines && toOutline ? ["Outline the defects", "#outline"] : ["Go on to finish", "#finish"];
  render(byId("advice"), [isSorting, isLikely && [inARow, waiting], isWhole && !waiting && next], () => {
    if (isSorting && isLikely) {
      const text = `The last ${count(inARow)} were all good, so the other ${count(waiting)} are very likely good. A faint defect may hide among them.`;
      return [html("div", {}, text, button("Call the rest good", () => callRestGood().then((reply) => reply && show(next[1]))))];
    }
    return [isSorting && isWhole && !waiting && html("div", {}, "Nothing is left to sort.", button(next[0], () => show(next[1])))];
  });
}

async function undoLast() {
  const reply = await undo();
  if (!reply) return;
  const { photo } = reply;
  const isOutline = tab === "#outline" && photo?.answer?.verdict === "faulty";
  if (photo) show(isOutline ? "#outline" : "#sort", photo);
  else show(tab);
}

async function listDatasets() {
  const names = await ask("datasets");
  if (names.length === 1) return location.replace(address("./", { dataset: names[0] }));
  const links = names.map((dataset) => html("a", { className: "button", href: address("./", { dataset }) }, dataset));
  byId("view").append(html("p", {}, names.length ? "Choose a dataset." : "The home has no dataset. Run `coach sort` with a folder of photos."), row(...links));
}

async function open(dataset, wanted) {
  session.dataset = dataset;
  document.title = `${dataset}: coach sort`;
  byId("title").textContent = dataset;
  const collections = await post("open");
  if (!collections.length) return byId("view").append(html("p", {}, "No mark, review batch or unlabelled photo waits here."));
  const keys = collections.map(([key]) => key);
  session.collection = keys.find((key) => key === wanted) ?? keys.find((key) => wanted?.endsWith("-") && key.startsWith(wanted)) ?? keys[0];

  const choice = byId("collections");
  choice.append(...collections.map(([key, title]) => new Option(title, key, false, key === session.collection)));
  choice.onchange = () => location.assign(address("./", { dataset, collection: choice.value }));
  choice.hidden = document.querySelector("nav").hidden = byId("undo").hidden = false;
  byId("undo").dataset.key = "u";
  byId("undo").onclick = undoLast;
  await poll();
  session.onchange = update;
  // It comes after the photo on the screen, for which a key may be on its way.
  session.onconflict = (photo) => { if (tab === "#sort" || photo.answer?.verdict === "faulty") view.chosen = photo; };
  show(location.hash);
  repeat(poll, 1);
}

addEventListener("hashchange", () => view && show(location.hash));
addEventListener("keydown", pressKey);
addEventListener("beforeunload", (event) => isSaving() && event.preventDefault());
// A message stays while someone sorts on, until it is clicked.
byId("problem").onclick = () => complain(null);
// Or Enter would press again the button that was last clicked.
addEventListener("pointerup", (event) => event.target.closest("button, a")?.blur());

const query = new URLSearchParams(location.search);
(query.get("dataset") ? open(query.get("dataset"), query.get("collection")) : listDatasets()).catch(complain);
