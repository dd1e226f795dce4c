// Elements and requests. Names and ids reach the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const button = (text, onclick) => html("button", { type: "button", onclick }, text);

// Replace an element's children only if `data` has changed, so that a tap keeps its target.
export function render(element, data, children) {
  const key = JSON.stringify(data);
  if (element.shown === key) return;
  element.shown = key;
  element.replaceChildren(...children().filter(Boolean));
}

export function address(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

// Return the response, or throw an error whose message can be shown.
export async function request(path, parameters, { seconds = 20, ...options } = {}) {
  let response;
  try {
    response = await fetch(address(path, parameters), { signal: AbortSignal.timeout(1000 * seconds), ...options });
  } catch {
    throw new Error("The server did not answer. Try again.");
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const message = answer.reason ?? answer.detail?.[0]?.msg ?? `The server refused it (${response.status}).`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const ask = async (...given) => (await request(...given)).json();

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

// Call `work` again and again, each time once the last has ended.
export async function repeat(work, seconds) {
  for (;;) {
    await work().catch(() => {});
    await pause(seconds);
  }
}
