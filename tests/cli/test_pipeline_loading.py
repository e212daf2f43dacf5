from pathlib import Path

import pytest


@pytest.mark.parametrize("line", ["tune", "demo --model"])
@pytest.mark.parametrize("name", ["model.safetensors", "missing.GGUF", "weights"])
def test_a_checkpoint_file_is_not_looked_up_on_the_hub(command, line, name):
    for present in ("model.safetensors", "weights"):
        Path(present).touch()
    status, _, err = command(f"{line} {name} --device cpu")
    assert status == 1 and name in err and "names a single file" in err
    assert "model_index.json" in err
