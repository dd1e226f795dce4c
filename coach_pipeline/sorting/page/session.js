// What the page knows of its collection, and the requests that change it.
import { ask, byId } from "./elements.js";
import { loadPicture } from "./viewer.js";

const SIDE = 1600;
const KEPT_PICTURES = 100;
const CONFLICT = 409;
const PATIENT = { seconds: 120 }; // Some requests run a network, or read a whole dataset.

export const session = { dataset: "", collection: "", state: null, onchange() {}, onconflict() {} };
// The photos whose answers are on their way, and must not be shown again meanwhile.
export const unsaved = new Set();
const undoable = [];
const pictures = new Map();
let queue = Promise.resolve();
let pending = 0;

const here = (more) => ({ dataset: session.dataset, collection: session.collection, ...more });

export const get = (path, parameters) => ask(path, here(parameters), PATIENT);

export function post(path, parameters, body) {
  const headers = { "Content-Type": "application/json" };
  return ask(path, here(parameters), { ...PATIENT, method: "POST", headers, body: JSON.stringify(body) });
}

export function complain(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

export function pictureOf({ sha256 }, side = SIDE) {
  const key = `${sha256} ${side}`;
  if (!pictures.has(key)) {
    pictures.set(key, loadPicture("picture", here({ sha256, side })));
    pictures.get(key).catch(() => pictures.delete(key));
    if (pictures.size > KEPT_PICTURES) pictures.delete(pictures.keys().next().value);
  }
  return pictures.get(key);
}

export const needsFullPicture = (photo) => Math.max(photo.width, photo.height) > SIDE;
export const isSaving = () => pending > 0;
export const canUndo = () => undoable.length > 0 || isSaving();

// Requests go one at a time, so that no old state follows a newer one.
function inTurn(work) {
  const done = queue.then(work);
  queue = done.catch(() => {});
  return done;
}

export const poll = () => inTurn(async () => {
  session.state = await get("state");
  session.onchange();
});

// Make a change. Return its reply, or if it fails, say why and return nothing.
function change(work, photos = []) {
  pending += 1;
  photos.forEach((photo) => unsaved.add(photo.sha256));
  session.onchange();
  return inTurn(async () => {
    let reply;
    try {
      reply = await work();
    } catch (error) {
      // The photo must be next in line by the time that the message asks for another answer.
      if (error.status === CONFLICT && photos.length === 1) await get("photo", { sha256: photos[0].sha256 }).then(session.onconflict, complain);
      complain(error);
    }
    session.state = reply?.state ?? await get("state").catch(() => session.state);
    photos.forEach((photo) => unsaved.delete(photo.sha256));
    pending -= 1;
    session.onchange();
    return reply;
  });
}

// Send a request that `undo` can take back.
export const act = (path, parameters, body, photos = []) => change(async () => {
  const reply = await post(path, parameters, body);
  if (reply.token) undoable.push({ token: reply.token, sha256: photos.length === 1 ? photos[0].sha256 : "" });
  return reply;
}, photos);

export function answer(photos, labels) {
  const seen = Object.fromEntries(photos.map((photo) => [photo.sha256, photo.revision]));
  return act("answers", {}, { seen, ...labels }, photos);
}

export const undo = () => change(() => undoable.length && post("undo", undoable.pop()) || null);
