"""ComfyUI's page in headless Chromium. Every step waits for a condition, and none for a time."""

import json
import os
import shutil
from contextlib import contextmanager

from comfyui_server import STEPS, TIMEOUT_S
from playwright.sync_api import expect, sync_playwright

# What a script about one node has. In the Vue view a node is an element, with a height of its own.
_ABOUT_NODE = """
    const node = app.graph.getNodeById(id);
    const panel = () => node.widgets.find(({ name }) => name === "sageattn256_report").element;
    const height = () => panel().closest("[data-node-id]")?.offsetHeight ?? node.size[1];
"""


@contextmanager
def browsing(server, vue):
    settings = {"Comfy.VueNodes.Enabled": vue, "Comfy.TutorialCompleted": True}
    settings |= {"Comfy.Minimap.Visible": False, "Comfy.Workflow.ShowMissingModelsWarning": False}
    server.open("/settings", json.dumps(settings).encode())
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        tab = browser.new_page(viewport={"width": 1280, "height": 1100})
        yield Page(tab, server)
        browser.close()


def workflow(*patches, samplers=({},)):
    """A loader with the id 1, MODEL nodes from 2 on, and samplers in a row from 11 on."""
    nodes = {"1": ("TinyModel", {"family": "AuraFlow", "copy": 0})}
    for number, (kind, inputs) in enumerate(patches, 2):
        # The page would fill in an input that is left out from the last workflow's node.
        optional = {"exact_blocks": "", "density": 1} if kind == "SageAttn256" else {}
        nodes[str(number)] = kind, {"model": [str(number - 1), 0], **optional, **inputs}
    sampling = {"model": [str(len(nodes)), 0], "positive": ["1", 1], "negative": ["1", 2]}
    sampling |= {"seed": 1, "steps": STEPS, "cfg": 1, "denoise": 1, "latent_image": ["1", 3]}
    for number, changes in enumerate(samplers, 11):
        nodes[str(number)] = "KSampler", sampling | changes
        sampling["latent_image"] = [str(number), 0]
    nodes["20"] = "SaveLatent", {"samples": sampling["latent_image"]}
    return {name: {"class_type": kind, "inputs": x} for name, (kind, x) in nodes.items()}


class Page:
    def __init__(self, tab, server):
        self.tab, self.server, self.errors = tab, server, []
        home = f"http://127.0.0.1:{server.port}"
        tab.set_default_timeout(1000 * TIMEOUT_S)
        tab.route(lambda url: not url.startswith(home), lambda route: route.abort())
        tab.on("pageerror", lambda error: self.errors.append(error.stack))
        tab.goto(home)
        self.wait_until_ready()

    def wait_until_ready(self):
        self.tab.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")
        self.tab.wait_for_function("app.api.clientId && !app.extensionManager.spinner")

    def on(self, id, script, value=None):
        return self.tab.evaluate(f"([id, value]) => {{ {_ABOUT_NODE} {script} }}", [id, value])

    def wait_for(self, id, condition, value=None):
        source = f"([id, value]) => {{ {_ABOUT_NODE} return {condition} }}"
        self.tab.wait_for_function(source, arg=[id, value], polling=50)

    def frames(self):
        """Waits until the page has been laid out and drawn, and its observers have been called."""
        frame = "new Promise(requestAnimationFrame)"
        self.tab.evaluate(f"async () => {{ for (let n = 0; n < 4; n++) await {frame} }}")

    def open(self, content, name):
        """Opens a file in a new tab, as dropping it on the page does. Seeds are then fixed."""
        script = """async ([text, name]) => {
            await app.handleFile(new File([text], name, { type: "application/json" }));
            for (const node of app.graph.nodes)
                for (const widget of node.widgets ?? [])
                    if (widget.name === "control_after_generate") widget.value = "fixed";
        }"""
        self.tab.evaluate(script, [json.dumps(content), f"{name}.json"])
        self.tab.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name
        )

    def switch(self, name):
        self.tab.locator(".workflow-tabs").get_by_text(name, exact=True).click()
        self.tab.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name
        )
        self.frames()

    def close_other_tabs(self):
        self.tab.evaluate(
            """async () => {
                const tabs = app.extensionManager.workflow;
                for (const tab of [...tabs.openWorkflows])
                    if (!tabs.isActive(tab)) await tabs.closeWorkflow(tab);
            }"""
        )

    def export(self):
        return self.tab.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")

    def set(self, id, **values):
        script = "for (const x of node.widgets) if (x.name in value) x.value = value[x.name]"
        self.on(id, script, values)

    def look_at(self, id):
        self.on(id, "app.canvas.ds.scale = 1; app.canvas.centerOnNode(node)")
        self.frames()

    def command(self, name):
        self.tab.evaluate("name => app.extensionManager.command.execute(name)", name)

    @contextmanager
    def running(self):
        """Queues a job, and afterwards waits until the page has its reports."""
        with self.tab.expect_response("**/sageattn256/reports/*") as response:
            self.command("Comfy.QueuePrompt")
            yield
        response.value.finished()
        self.frames()

    def run(self):
        """Returns whether anything was sampled, as opposed to coming from the cache."""
        start = self.server.log.stat().st_size
        with self.running():
            pass
        return b"it/s" in (log := self.server.log.read_bytes()[start:]) or b"s/it" in log

    def shows(self, id, start):
        """Waits until the panel on the screen begins with this text, and returns its lines."""
        self.look_at(id)
        self.wait_for(id, "panel().isConnected && panel().textContent.startsWith(value)", start)
        return self.on(id, "return [...panel().firstChild.children].map((x) => x.textContent)")
