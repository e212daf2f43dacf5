// Gives each tab the reports of the last job that it queued. The server keeps them with the job's
// results (reports.py), so it makes no difference whether those were computed or came from the cache.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { KINDS, addPanel, draw } from "./panel.js";

// A tab is known by its change tracker, which also holds its images. Copies of a workflow share
// their id, and an undo makes every node anew.
const activeTab = () => app.extensionManager.workflow.activeWorkflow?.changeTracker;
const shown = new WeakMap(); // by tab: its `reports` by node, and whether they are `old`
const tabs = new Map(); // by job
const pictures = new Set();

// A job from the cache can end before its id has arrived, so everything happens in turn.
let turn = Promise.resolve();
function inTurn(task) {
  turn = turn.then(task).catch(console.warn);
}

// The id of a node in a subgraph is a path, such as "12:3". A subgraph that is used twice has only
// one of each node, which shows the reports of both uses.
function ourNodes(graph, path = "", found = new Map()) {
  for (const node of graph.nodes) {
    if (node.subgraph) ourNodes(node.subgraph, `${path}${node.id}:`, found);
    if (node.comfyClass in KINDS) found.set(node, [...(found.get(node) ?? []), path + node.id]);
  }
  return found;
}

function redraw() {
  const { reports = {}, old = false } = shown.get(activeTab()) ?? {};
  for (const [node, ids] of ourNodes(app.graph)) {
    draw(node, ids.flatMap((id) => reports[id] ?? []), old);
  }
}

function show(tab, state) {
  shown.set(tab, state);
  if (tab === activeTab()) redraw();
}

function started({ prompt_id }) {
  const tab = tabs.get(prompt_id);
  if (tab) show(tab, { ...shown.get(tab), old: true });
}

async function ended({ prompt_id, node_id, node_type, exception_message }) {
  const tab = tabs.get(prompt_id);
  if (!tabs.delete(prompt_id)) return;
  const reports = await (await api.fetchApi(`/sageattn256/reports/${prompt_id}`)).json();
  if (node_type in KINDS && exception_message) {
    reports[node_id] = [{ text: `The node could not run\n${exception_message.trim()}` }];
  }
  show(tab, { reports });

  const known = pictures.size;
  for (const { picture } of Object.values(reports).flat()) if (picture) pictures.add(picture);
  if (pictures.size > known) app.refreshComboInNodes(); // a picture comes with a new profile
}

app.registerExtension({
  name: "sageattn256.report",
  nodeCreated(node) {
    if (node.comfyClass in KINDS) addPanel(node);
  },
  afterLoadGraph: redraw,
  setup() {
    // No event says which tab queues a job.
    const { queuePrompt } = api;
    api.queuePrompt = function (...args) {
      const [tab, queued] = [activeTab(), queuePrompt.apply(this, args)];
      if (tab) inTurn(async () => tabs.set((await queued).prompt_id, tab));
      return queued;
    };
    // Front end 1.47 lacks `afterLoadGraph`, and its other hooks come before the tab is active.
    const { loadGraphData } = app;
    app.loadGraphData = function (...args) {
      return loadGraphData.apply(this, args).finally(redraw);
    };

    const on = (event, task) => api.addEventListener(event, (e) => inTurn(() => task(e.detail)));
    on("execution_start", started);
    for (const end of ["success", "error", "interrupted"]) on(`execution_${end}`, ended);
    on("graphCleared", () => shown.delete(activeTab()));
  },
});
