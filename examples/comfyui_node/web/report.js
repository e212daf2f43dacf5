// The panel in which both nodes show their report. ComfyUI's own progress text has a fixed height,
// loses its line breaks in the Vue node view, and is read as HTML.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

// A new node's width, and what it shows until it has a report.
const KINDS = {
  SageAttn256: { width: 380, waiting: "The report appears here once this model has sampled." },
  SageAttn256Tune: {
    width: 640,
    waiting:
      "The errors appear here once this model has sampled, which takes longer than usual." +
      " The first time on a GPU, a kernel is also compiled for each precision.",
  },
};
const WIDGET = "sageattn256_report";
const MARGINS = 20; // that the canvas leaves around a widget

// The latest of each node in each workflow. An undo or a change of tabs makes every node anew.
const reports = new Map();
let panels = 0;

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

  let height = 30;
  // Unless the widget's type is new, the Vue view keeps showing the last node with this id's panel.
  const widget = node.addDOMWidget(WIDGET, `${WIDGET}_${panels++}`, panel, {
    serialize: false, // not an input of the prompt
    getMinHeight: () => height + MARGINS,
  });
  widget.serialize = false; // nor a value in the saved workflow
  draw(node, {});
  node.setSize([KINDS[node.comfyClass].width, node.computeSize()[1]]);

  // The node grows to hold the report, however its lines wrap and whenever its picture loads.
  new ResizeObserver(() => {
    height = content.offsetHeight || height; // 0 while the node is out of sight
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    node.setDirtyCanvas(true, true);
  }).observe(content);
}

function draw(node, { text, picture }) {
  const content = node.widgets.find(({ name }) => name === WIDGET).element.firstChild;
  if (!text) {
    const textContent = KINDS[node.comfyClass].waiting;
    content.replaceChildren(element("div", "opacity: 0.6", { textContent }));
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

function show(report) {
  if (report.workflow !== app.graph.id) return;
  // The id of a node in a subgraph is a path, such as "12:3".
  let node = { subgraph: app.graph };
  for (const id of report.node.split(":")) node = node?.subgraph?.getNodeById(id);
  if (node?.comfyClass in KINDS) draw(node, report);
}

app.registerExtension({
  name: "sageattn256.report",
  nodeCreated(node) {
    if (node.comfyClass in KINDS) addPanel(node);
  },
  afterConfigureGraph() {
    reports.forEach(show);
  },
  setup() {
    api.addEventListener("sageattn256.report", ({ detail }) => {
      reports.set(`${detail.workflow} ${detail.node}`, detail);
      show(detail);
      if (detail.picture) app.refreshComboInNodes(); // it comes with a new profile
    });
  },
});
