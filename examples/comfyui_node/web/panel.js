// The panel in which both nodes show their report. ComfyUI's own progress text has a fixed height,
// loses its line breaks in the Vue node view, and is read as HTML.

import { api } from "../../scripts/api.js";

// A new node's width, and what it shows while it has no report.
export const KINDS = {
  SageAttn256: { width: 380, waiting: "The report appears here once this model has sampled." },
  SageAttn256Tune: {
    width: 640,
    waiting:
      "The errors appear here once this model has sampled, which takes longer than usual." +
      " The first time on a GPU, a kernel is also compiled for each precision.",
  },
};
const OLD = "From the run before this one:";
const WIDGET = "sageattn256_report";
const PICTURE = "sageattn256-picture"; // the class of a picture's frame
const MARGINS = 20; // that the canvas leaves around a widget

let panels = 0;

function element(tag, style, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.style.cssText = style;
  return made;
}

function alsoOn(node, event, listener) {
  const before = node[event];
  node[event] = function (...args) {
    listener();
    return before?.apply(this, args);
  };
}

export function addPanel(node) {
  const content = element("div", "padding: 6px 8px; white-space: pre-wrap; overflow-wrap: anywhere");
  const panel = element(
    "div",
    "overflow: auto; border-radius: 6px; font: 12px/1.45 sans-serif;" +
      "color: var(--input-text); background: var(--comfy-input-bg)",
  );
  panel.append(content);

  let height = 30;
  // Unless the widget's type is new, the Vue view keeps showing the last node with this id's panel.
  const widget = node.addDOMWidget(WIDGET, `${WIDGET}_${panels++}`, panel, {
    serialize: false, // not an input of the prompt
    getMinHeight: () => height + MARGINS,
  });
  widget.serialize = false; // nor a value in the saved workflow
  draw(node);
  node.setSize([KINDS[node.comfyClass].width, node.computeSize()[1]]);

  // The node fits the report, however its lines wrap and whenever its picture loads.
  const observer = new ResizeObserver(() => {
    if (!content.offsetHeight) return; // the node is out of sight
    height = content.offsetHeight;
    node.setSize([node.size[0], node.computeSize()[1]]);
    node.setDirtyCanvas(true, true);
  });
  // Sizes are kept by id, so a node that has left the graph would resize the next one with its id.
  alsoOn(node, "onAdded", () => observer.observe(content));
  alsoOn(node, "onRemoved", () => observer.disconnect());
}

// Each section has a `text`, and perhaps a `picture`. `old` marks a report while a newer job runs.
export function draw(node, sections = [], old = false) {
  const content = node.widgets.find(({ name }) => name === WIDGET).element.firstChild;
  const remark = sections.length ? old && OLD : KINDS[node.comfyClass].waiting;
  content.style.opacity = remark ? 0.6 : 1;
  content.replaceChildren(...(remark ? [line(remark)] : []), ...sections.flatMap(section));
}

function line(textContent, style = "") {
  return element("div", style, { textContent });
}

function section({ text, picture }) {
  const [headline, ...details] = text.split("\n");
  const lines = [line(headline, "font-weight: bold"), ...details.map((detail) => line(detail))];
  if (!picture) return lines;
  const url = api.apiURL(`/view?${new URLSearchParams({ filename: picture, type: "temp" })}`);
  const frame = element("a", "display: block; margin-top: 6px; max-height: 600px; overflow: auto", {
    className: PICTURE,
    href: url,
    target: "_blank",
    title: "Open at full size",
  });
  frame.append(element("img", "display: block; width: 100%", { src: url, alt: "Error by layer" }));
  return [...lines, frame];
}

// The Vue view captures the wheel to zoom, before any listener of a node could.
window.addEventListener(
  "wheel",
  (event) => {
    const frame = event.target.closest?.(`.${PICTURE}`);
    const zooms = event.ctrlKey || event.metaKey;
    if (frame && frame.scrollHeight > frame.clientHeight && !zooms) event.stopPropagation();
  },
  { capture: true, passive: true },
);
