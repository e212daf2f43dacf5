// The panel in which both nodes show their report. ComfyUI's own progress text has a fixed height,
// loses its line breaks in the Vue node view, and is read as HTML.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WIDTHS = { SageAttn256: 380, SageAttn256Tune: 640 }; // of a new node
const WIDGET = "sageattn256_report";
const WAITING = "The report appears here once this model has sampled.";
const MARGINS = 20; // that the canvas leaves around a widget

function element(tag, style, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.style.cssText = style;
  return made;
}

function addPanel(node) {
  const content = element("div", "padding: 6px 8px; white-space: pre-wrap; overflow-wrap: anywhere");
  const panel = element(
    "div",
    "overflow: auto; border-radius: 6px; font: 12px/1.45 sans-serif;" +
      "color: var(--input-text); background: var(--comfy-input-bg)",
  );
  panel.append(content);
  draw(content, {});

  let height = 30;
  const widget = node.addDOMWidget(WIDGET, WIDGET, panel, {
    serialize: false, // not an input of the prompt
    getMinHeight: () => height + MARGINS,
  });
  widget.serialize = false; // nor a value in the saved workflow
  node.setSize([WIDTHS[node.comfyClass], node.computeSize()[1]]);

  // The node grows to hold the report, however its lines wrap and whenever its picture loads.
  new ResizeObserver(() => {
    height = content.offsetHeight || height; // 0 while the node is out of sight
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    node.setDirtyCanvas(true, true);
  }).observe(content);
}

function draw(content, { text, picture }) {
  if (!text) {
    content.replaceChildren(element("div", "opacity: 0.6", { textContent: WAITING }));
    return;
  }
  const [headline, ...details] = text.split("\n");
  content.replaceChildren(
    element("div", "font-weight: bold", { textContent: headline }),
    ...details.map((line) => element("div", "", { textContent: line })),
  );
  if (picture) {
    const url = api.apiURL(`/view?${new URLSearchParams({ filename: picture, type: "temp" })}`);
    const link = element("a", "display: block; margin-top: 6px; max-height: 600px; overflow: auto", {
      href: url,
      target: "_blank",
      title: "Open at full size",
    });
    link.append(element("img", "display: block; width: 100%", { src: url, alt: "Error by layer" }));
    content.append(link);
  }
}

// The id of a node in a subgraph is a path, such as "12:3".
function findNode(path) {
  let node = { subgraph: app.graph };
  for (const id of String(path).split(":")) node = node?.subgraph?.getNodeById(id);
  return node;
}

app.registerExtension({
  name: "sageattn256.report",
  nodeCreated(node) {
    if (node.comfyClass in WIDTHS) addPanel(node);
  },
  setup() {
    api.addEventListener("sageattn256.report", ({ detail }) => {
      const widget = findNode(detail.node)?.widgets?.find(({ name }) => name === WIDGET);
      if (widget) draw(widget.element.firstChild, detail);
      if (detail.picture) app.refreshComboInNodes(); // it comes with a new profile
    });
  },
});
