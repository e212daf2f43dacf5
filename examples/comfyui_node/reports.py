"""Keeps what the nodes report together with the result that it describes.

A report is made while a sampler node runs, and that node's result may later come from ComfyUI's
cache, for any tab. So a report is stored as ComfyUI stores the result: under the sampler node and
all that leads to it. The reports of a job are then those of the samplers in it, whether they ran or
not. web/report.js asks for them when its job ends.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aiohttp import web
from server import PromptServer

Section = dict[str, str]  # its "text", and perhaps the name of a "picture" in the temp folder
Render = Callable[[list[Any]], list[Section]]  # makes a node's report of all its records

MOST_RESULTS = 4096


class _Result(NamedTuple):
    job: str
    records: list[tuple[str, Render, Any]]  # with the id of the node that made each


_results: dict[str, _Result] = {}  # by the sampler node's signature, the oldest first


def recorder(node_id: str, render: Render) -> Callable[[Any], None]:
    """A function that adds a record of this node's to the result that is being computed."""

    def record(entry: Any) -> None:
        server = PromptServer.instance
        running, _ = server.prompt_queue.get_current_queue_volatile()
        # ComfyUI notes which node runs only for a job that has a client.
        if not running or server.last_node_id not in running[0][2]:
            return
        _, job, prompt, *_ = running[0]
        key = _signatures(prompt, [server.last_node_id])[server.last_node_id]
        if key not in _results or _results[key].job != job:  # one node may sample many times
            _results.pop(key, None)
            _results[key] = _Result(job, [])
        _results[key].records.append((str(node_id), render, entry))
        if len(_results) > MOST_RESULTS:
            del _results[next(iter(_results))]

    return record


def reports_of(job: str) -> dict[str, list[Section]]:
    """By node. A job is still in the queue when its client hears that it has ended."""
    queue = PromptServer.instance.prompt_queue
    running, _ = queue.get_current_queue_volatile()
    ended = [entry["prompt"] for entry in queue.get_history(job).values()]
    entries = defaultdict(list)
    for _, _, prompt, _, outputs, *_ in [x for x in (*running, *ended) if x[1] == job][:1]:
        for key in dict.fromkeys(_signatures(prompt, outputs).values()):
            for node_id, render, entry in _results.get(key, _Result(job, [])).records:
                entries[node_id, render].append(entry)
    return {node_id: render(own) for (node_id, render), own in entries.items()}


@PromptServer.instance.routes.get("/sageattn256/reports/{job}")
async def _get_reports(request: web.Request) -> web.Response:
    return web.json_response(reports_of(request.match_info["job"]))


def _signatures(prompt: dict[str, Any], last_nodes: Iterable[str]) -> dict[str, str]:
    """For these nodes and all that lead to them, a digest of what each one's result depends on."""
    found: dict[str, str] = {}

    def signature(node_id: str) -> str:
        if node_id not in found:
            node = prompt[node_id]
            inputs = {name: source(value) for name, value in node["inputs"].items()}
            # Our nodes are given their id, which makes it one of their inputs.
            own_id = node["class_type"].startswith("SageAttn256") and node_id
            parts = node["class_type"], own_id, node.get("is_changed"), inputs
            text = json.dumps(parts, sort_keys=True, default=repr)
            found[node_id] = hashlib.sha256(text.encode()).hexdigest()
        return found[node_id]

    def source(value: Any) -> Any:
        match value:
            case [str(node_id), int(output)] if node_id in prompt:
                return signature(node_id), output
        return value

    for node_id in last_nodes:
        signature(node_id)
    return found
