// The view that says what will be trained on, starts the run, and shows how it ended.
import { count, note, row } from "./controls.js";
import { address, button, html } from "./elements.js";
import { act, complain, get, poll, post, session } from "./session.js";

const percent = (share) => (share === null ? "not known" : `${(100 * share).toFixed(1)}%`);

export const callRestGood = () => act("rest-good", { count: session.state.waiting });

export class FinishView {
  constructor(element) {
    this.element = element;
  }

  update() {
    const { counts, waiting, is_whole: isWhole, unreadable, run, version } = session.state;
    const key = JSON.stringify([counts, isWhole && waiting, unreadable, run, version]);
    if (key === this.key) return;
    this.key = key;
    get("summary").then((summary) => {
      if (key === this.key && !this.isClosed) this.element.replaceChildren(html("div", { className: "finish" }, ...parts(summary)));
    }, complain);
  }
}

function parts({ sets, plan, unreadable }) {
  const { run, to_outline: toOutline, kinds, version } = session.state;
  const start = Object.assign(button("Finish and train", () => act("finish")), { className: "ok", disabled: !plan || Boolean(run?.is_running) });
  const lack = kinds.needs_outlines ? "A detector cannot learn from them." : "Only a detector needs one.";
  return [
    run && outcome(run),
    html("h2", {}, "Train a model"),
    html("p", {}, plan ?? "No photo has an answer yet.", version && ` Version ${version} is live, and stays so unless the new model passes the gate.`),
    toOutline && html("p", {}, `${count(toOutline)} faulty photo(s) have no outline. ${lack}`),
    ...rest(),
    row(start),
    sets.length && html("h2", {}, "Label sets"),
    sets.length && html("table", {}, ...sets.map(setRow)),
    unreadable.length && html("h2", {}, "Files that cannot be read"),
    unreadable.length && html("table", { id: "unreadable" }, ...unreadable.map((cells) => tableRow(...cells))),
  ];
}

function rest() {
  const { waiting, is_pile: isPile, is_whole: isWhole, is_rest_likely_good: isLikely, kinds } = session.state;
  if (!isWhole) return [html("p", {}, "Some photos have not been looked at yet. Those without an answer are not trained on.")];
  if (!waiting) return [];
  const advice = isLikely ? "They are very likely good." : "Some may well be faulty, so sort on first.";
  const text = `${count(waiting)} photo(s) have no answer, and are not trained on.`;
  if (!isPile || !kinds.good.length) return [html("p", {}, text)];
  const call = () => (isLikely || confirm("Faulty parts among them would be learnt as good. Call them all good?")) && callRestGood();
  return [html("p", {}, `${text} ${advice}`), row(button("Call them good", call), note("That is saved as the model's answer, and not as yours."))];
}

function outcome({ text, command, rates, verdict = "" }) {
  const report = { href: address("report", { dataset: session.dataset }), target: "_blank" };
  return html("div", { className: `outcome ${verdict}`, id: "outcome" },
    html("p", {}, html("b", {}, text)),
    rates && html("p", {}, `Faulty parts passed: ${percent(rates.escapes)}. Good parts rejected: ${percent(rates.false_rejects)}. `, html("a", report, "Open the report")),
    command && html("p", {}, html("code", {}, command)));
}

const tableRow = (...cells) => html("tr", {}, ...cells.map((cell) => html("td", {}, cell)));

function setRow({ number, source, user, labelled_by: labelledBy, images }) {
  const withdraw = () => confirm(`Stop training on set ${number}? It stays on disk.`) && post("withdraw", { number }).then(poll).catch(complain);
  const giver = labelledBy === "model" ? `the model, for ${user}` : user;
  return tableRow(`Set ${number}`, `${count(images)} image(s)`, `by ${giver}`, source, button("Withdraw", withdraw));
}
