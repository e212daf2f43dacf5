"""What both nodes need of ComfyUI: the folder of profiles, and a panel for their report."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import folder_paths
from server import PromptServer

CATEGORY = "model/patch"
FOLDER = "sageattn256"

with suppress(OSError):  # a container's models are often read-only, and profiles are optional
    os.makedirs(os.path.join(folder_paths.models_dir, FOLDER), exist_ok=True)
folder_paths.add_model_folder_path(FOLDER, os.path.join(folder_paths.models_dir, FOLDER))


class Panel:
    """The report on one node, which web/report.js draws. A new panel clears the last report."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self.show("")

    def show(self, text: str, picture: Path | None = None) -> None:
        report = {"workflow": _running_workflow(), "node": str(self._node_id), "text": text}
        if picture is not None:  # the browser may read ComfyUI's temp folder, and not its models
            report["picture"] = name = f"sageattn256_{uuid.uuid4().hex}.png"
            os.makedirs(temp := folder_paths.get_temp_directory(), exist_ok=True)
            shutil.copyfile(picture, os.path.join(temp, name))
        server = PromptServer.instance
        server.send_sync("sageattn256.report", report, server.client_id)


def _running_workflow() -> str | None:
    """Its id, since the browser may show another tab by now. A script's prompt has none.

    A hidden input would not do: workflows with the same node share its cached result.
    """
    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    with suppress(LookupError, TypeError):
        return running[0][3]["extra_pnginfo"]["workflow"]["id"]
    return None
