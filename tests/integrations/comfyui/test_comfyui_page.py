"""The nodes as a user has them: in ComfyUI's page, in both of its views."""

import itertools
import json
from contextlib import contextmanager

import pytest
from comfyui_server import (
    PACK,
    RELEASED,
    ROOT,
    TORCH_ATTENTION,
    needs_comfyui,
    node,
    serving,
    tuning_node,
)

pytest.importorskip("playwright")
from comfyui_page import browsing, expect, workflow

ALL, NONE = "12 of 12 calls quantized", "No gain: no call was quantized"
WAITING = "The report appears here"
BYPASSED = 4  # a node's mode

pytestmark = needs_comfyui
numbers = itertools.count(100)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its cache keeps every result, however little memory the machine has left."""
    flags = TORCH_ATTENTION, "--cache-lru", "1000"
    with serving(tmp_path_factory.mktemp("comfyui"), ROOT, flags) as server:
        yield server


@pytest.fixture(scope="module", params=["canvas", "vue"])
def browser(server, request):
    with browsing(server, vue=request.param == "vue") as page:
        yield page


@pytest.fixture
def page(browser):
    yield browser
    browser.close_other_tabs()
    assert not [stack for stack in browser.errors if "sageattn256" in stack]


def start(page, *patches, samplers=({},)):
    """Opens a workflow that has not run yet, and returns the name of its tab."""
    seed = next(numbers)
    page.open(workflow(*patches, samplers=[{"seed": seed} | x for x in samplers]), f"w{seed}")
    return f"w{seed}"


@contextmanager
def cancelled_run(page):
    """The body runs while the sampler waits in `StallLongRuns`."""
    log, start = page.server.log, page.server.log.stat().st_size
    with page.running():
        page.server.wait_for(lambda: b"Waiting to be cancelled" in log.read_bytes()[start:])
        try:
            yield
        finally:
            page.server.open("/interrupt", b"{}")


@pytest.mark.parametrize(
    "removal",
    [
        f"node.mode = {BYPASSED}",
        "app.graph.getNodeById(1).connect(0, app.graph.getNodeById(11), 0)",
    ],
    ids=["bypassed", "unwired"],
)
def test_a_node_that_had_no_part_in_the_result_has_no_report(page, removal):
    start(page, node())
    page.run()
    page.shows(2, ALL)
    page.on(2, removal)
    assert page.run()
    page.shows(2, WAITING)


def test_a_result_from_the_cache_has_its_report_after_a_cancelled_run(page):
    start(page, node(), ("StallLongRuns", {}))
    page.run()
    page.set(11, steps=20)
    with cancelled_run(page):
        assert page.shows(2, "From the run before this one")[1].startswith(ALL)
    page.shows(2, "The sampling stopped before its end")
    page.set(11, steps=4)
    assert not page.run()
    page.shows(2, ALL)


def test_reports_and_pictures_come_back_after_a_reload(page):
    both = workflow(node(), samplers=[{"seed": next(numbers)}, {"model": ["3", 0]}])
    both["3"] = {"class_type": "SageAttn256Tune", "inputs": {"model": ["1", 0], **tuning_node()[1]}}
    page.open(both, "both")
    assert page.run()
    tuned, graph = page.shows(3, "Saved as tuned"), page.export()
    page.tab.reload()
    page.wait_until_ready()
    page.open(graph, "reloaded")
    page.shows(2, WAITING)
    assert not page.run()
    page.shows(2, ALL)
    assert page.shows(3, "Saved as tuned") == tuned
    page.wait_for(3, "panel().querySelector('img').naturalWidth")


def test_copies_of_a_workflow_have_their_own_reports(page):
    name = start(page, node())
    exported = page.export()
    page.set(2, exact_first_steps=1)
    page.run()
    page.open(exported, "export")
    page.shows(2, WAITING)
    page.run()
    for tab, report in 2 * [(name, "9 of 12"), ("export", ALL)]:
        page.switch(tab)
        page.shows(2, report)


def test_a_job_reports_to_its_own_tab_while_another_is_shown(page):
    name = start(page, node(), ("StallLongRuns", {}), samplers=[{"steps": 20}])
    with cancelled_run(page):
        page.open(page.export(), "other")
    page.shows(2, WAITING)
    page.switch(name)
    page.shows(2, "The sampling stopped")


def test_each_cached_setting_has_its_own_report(page):
    start(page, node())
    for steps, sampled, report in ((0, True, ALL), (5, True, NONE), (0, False, ALL)):
        page.set(2, exact_first_steps=steps)
        assert page.run() == sampled
        page.shows(2, report)


def test_two_samplers_are_summed_also_where_one_is_cached(page):
    start(page, node(exact_first_steps=2), samplers=[{}, {"steps": 2, "denoise": 0.5}])
    for steps, report in ((2, "6 of 18 calls"), (1, "6 of 15 calls")):
        page.set(12, steps=steps)
        page.run()
        assert page.shows(2, report)[-1] == "That is the sum of 2 samplings"


def test_a_density_without_a_sparse_call_says_so(page):
    start(page, node(density=0.5, always=False))
    page.run()
    assert page.shows(2, NONE)[1:] == [
        "12 left to ComfyUI: not on an NVIDIA GPU",
        "No call was sparse, for the reasons above",
    ]


def test_a_node_in_a_subgraph_has_its_report(page):
    start(page, node())
    script = "return app.graph.convertToSubgraph(new Set([node])).node.id"
    outer = page.on(2, script)
    page.run()
    inner = "node.subgraph.nodes[0].widgets.at(-1).element.textContent"
    page.wait_for(outer, f"{inner}.startsWith(value)", ALL)


def test_a_wrong_value_is_explained_on_the_node(page):
    start(page, node(exact_blocks="<img/src=x>"))
    page.run()
    assert page.shows(2, "The node could not run")[1].endswith('got "<img/src=x>"')
    page.set(2, exact_blocks="diffusion_model.single_layers.{0-1}.attn")
    page.run()
    page.shows(2, "4 of 12 calls")


def test_leaving_a_tab_resizes_no_node_of_the_next(page):
    other = workflow(("HalveValues", {}))
    page.open(other, "plain")
    page.look_at(2)
    size = page.on(2, "return [...node.size]")
    start(page, node())
    page.run()
    page.shows(2, ALL)
    page.switch("plain")
    page.look_at(2)
    assert [x["size"] for x in page.export()["nodes"] if str(x["id"]) == "2"] == [size]


def test_a_node_grows_and_shrinks_with_its_report(page):
    start(page, node())
    page.run()
    page.shows(2, ALL)
    page.frames()
    short = page.on(2, "return height()")
    page.set(2, exact_first_steps=1, exact_last_steps=1, exact_blocks="0", density=0.5)
    page.run()
    page.shows(2, "2 of 12")
    page.wait_for(2, "height() > value + 40", short)
    page.set(2, exact_first_steps=0, exact_last_steps=0, exact_blocks="", density=1)
    page.run()
    page.wait_for(2, "height() === value", short)


def test_a_tall_picture_scrolls(page):
    start(page, tuning_node(name="tall"))
    page.run()
    page.shows(2, "Saved as tall")
    page.on(2, "panel().querySelector('img').style.height = '2000px'")  # as for a deep model
    page.wait_for(2, "height() > 600")
    page.look_at(2)
    page.tab.get_by_title("Open at full size").hover()
    page.tab.mouse.wheel(0, 300)
    page.wait_for(2, "panel().querySelector('a').scrollTop > 0")
    assert page.on(2, "return height() < 1100 && app.canvas.ds.scale === 1")


@pytest.mark.parametrize("words", ["SageAttention", "int8", "sparse"])
def test_the_search_finds_both_nodes(page, words):
    page.command("Workspace.SearchBox.Toggle")
    dialog = page.tab.get_by_role("dialog").filter(has=page.tab.get_by_role("combobox"))
    dialog.get_by_role("combobox").first.fill(words)
    for name in ("Quantized Attention", "Tune Attention"):
        expect(dialog.get_by_text(name).first).to_be_visible()
    page.tab.keyboard.press("Escape")
    expect(dialog).to_be_hidden()


@pytest.mark.parametrize(
    ("path", "id", "small", "report"),
    [
        (RELEASED / "workflow.json", 2, {}, "325 left to ComfyUI: not on an NVIDIA GPU"),
        (RELEASED / "workflow-both-nodes.json", 2, {}, "reference int8/fp16/fp32, density 0.5"),
        (PACK / "example_workflows/auraflow.json", 2, {}, "325 left to ComfyUI"),
        (PACK / "example_workflows/wan_video.json", 5, {"always": True}, "max_error 0.03"),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_saved_workflows_and_templates_run(page, server, path, id, small, report):
    saved = json.loads(path.read_bytes())
    for each in saved["nodes"]:
        if "Loader" in each["type"]:  # ComfyUI wants the file to exist, though it is not read
            folder = {"UNET": "diffusion_models", "CLIP": "text_encoders", "VAEL": "vae"}
            file = server.base / "models" / folder.get(each["type"][:4], "checkpoints")
            file.mkdir(exist_ok=True)
            (file / each["widgets_values"][0]).touch()
    page.command("Comfy.RefreshNodeDefinitions")
    page.open(saved, path.stem)
    for each in saved["nodes"]:
        page.set(each["id"], width=128, height=128, length=5, **small)
    page.run()
    page.wait_for(id, "panel().textContent.includes(value)", report)
    server.wait_for(lambda: not server.request("/queue")["queue_running"])
    (job,) = server.request("/history?max_items=1").values()
    assert job["status"]["status_str"] == "success"
