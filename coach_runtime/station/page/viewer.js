// A picture with boxes or outlines over it, which can be zoomed and dragged.
import { button, html, request, svg } from "./elements.js";

const MAX_ZOOM = 32;
const LEAST_BOX = 0.03; // Of the picture's longer side, so that a speck shows from afar.

export async function loadPicture(path, parameters) {
  const response = await request(path, parameters);
  const [width, height] = response.headers.get("X-Image-Size").split(" ").map(Number);
  return { width, height, blob: await response.blob() };
}

export class Viewer {
  constructor({ width, height, blob }, marks) {
    this.side = Math.max(width, height);
    this.image = svg("image", { width, height, preserveAspectRatio: "none" });
    this.boxes = svg("g", {});
    const about = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The part" };
    this.element = html("div", { className: "viewer" }, svg("svg", about, this.image, this.boxes));
    this.zoom = 1;
    this.showPicture(blob);
    this.showMarks(marks);
  }

  showPicture(blob) {
    const source = URL.createObjectURL(blob);
    this.image.onload = this.image.onerror = () => URL.revokeObjectURL(source);
    this.image.setAttribute("href", source);
  }

  // Each mark has a `box`, may have `polygons`, and says whether it `rejects` the part.
  showMarks(marks) {
    this.boxes.replaceChildren(...marks.flatMap((mark) => outline(mark, this.side)));
  }

  // Return the picture's own x and y under the pointer.
  pixelAt({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(this.boxes.getScreenCTM().inverse());
    return [Math.floor(x), Math.floor(y)];
  }

  // Let the mouse zoom and drag it, as fingers scroll it. Return its buttons.
  controls() {
    const { element } = this;
    element.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(event.deltaY < 0 ? 1.25 : 0.8, event.clientX, event.clientY);
    };
    element.ondblclick = (event) => this.zoomBy(2, event.clientX, event.clientY);
    element.onpointermove = (event) => {
      if (event.buttons && event.pointerType === "mouse") element.scrollBy(-event.movementX, -event.movementY);
    };
    const toggle = button("Hide boxes", () => {
      toggle.textContent = element.classList.toggle("plain") ? "Show boxes" : "Hide boxes";
    });
    const zooms = [button("Zoom in", () => this.zoomIn()), button("Zoom out", () => this.zoomBy(0.5))];
    return this.boxes.firstChild ? [...zooms, toggle] : zooms;
  }

  // From the whole picture, it goes to the first box.
  zoomIn() {
    const first = this.zoom === 1 && this.boxes.firstChild;
    this.zoomBy(2);
    if (!first) return;
    const [to, from] = [first, this.element].map((one) => centre(one.getBoundingClientRect()));
    this.element.scrollBy(to[0] - from[0], to[1] - from[1]);
  }

  // The point at that place of the screen stays where it is. By default, the middle does.
  zoomBy(factor, ...place) {
    const { element } = this;
    const frame = element.getBoundingClientRect();
    const [screenX, screenY] = place.length ? place : centre(frame);
    const [x, y] = [screenX - frame.left, screenY - frame.top];
    const zoom = Math.min(Math.max(this.zoom * factor, 1), MAX_ZOOM);
    const growth = zoom / this.zoom;
    const [left, top] = [(element.scrollLeft + x) * growth - x, (element.scrollTop + y) * growth - y];
    this.zoom = zoom;
    element.style.setProperty("--zoom", zoom);
    element.scrollTo(left, top);
    this.onzoom?.();
  }
}

const centre = ({ left, top, width, height }) => [left + width / 2, top + height / 2];

function outline({ box: [left, top, right, bottom], polygons, rejects }, side) {
  const style = { class: rejects ? "rejects" : "allowed" };
  if (polygons?.length) {
    const shape = { d: polygons.map((corners) => `M${corners.join(" ")}z`).join("") };
    return [svg("path", shape), svg("path", { ...shape, ...style })];
  }
  const margin = (length) => Math.max((LEAST_BOX * side - length) / 2, 0.004 * side);
  const [across, down] = [margin(right - left), margin(bottom - top)];
  const place = { x: left - across, y: top - down, width: right - left + 2 * across, height: bottom - top + 2 * down };
  return [svg("rect", place), svg("rect", { ...place, ...style })];
}
