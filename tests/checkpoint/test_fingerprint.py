import shutil

import pytest
from safetensors.torch import load_file, save_file

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.fingerprint import fingerprint


def of(folder, *settings):
    return fingerprint(open_checkpoint(folder / "base", folder / "adapter"), *settings)


@pytest.mark.parametrize("part", ["base", "adapter/text", "adapter/multimodal"])
def test_it_follows_the_weights_and_not_the_folder(checkpoint, tmp_path, part):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    assert of(copy) == of(checkpoint) != of(copy, "int8")
    file = next(
        file for file in (copy / part).glob("*.safetensors") if any("up_proj" in key for key in load_file(file))
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[next(name for name in tensors if "up_proj" in name and not name.startswith("mtp"))] *= 1.5
    file.unlink()
    save_file(tensors, file)
    assert of(copy) != of(checkpoint)
