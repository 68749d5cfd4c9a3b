"""Exports a Qwen3.5 for OpenVINO, with BF16 weights. It runs in OpenVINO's own environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import openvino as ov
import torch


def export(base: Path, out: Path) -> None:
    options = "--task", "image-text-to-text", "--weight-format", "fp16"
    exporter = Path(sys.executable).with_name("optimum-cli")
    subprocess.run([exporter, "export", "openvino", "--model", base, *options, out], check=True)
    shutil.copy(base / "preprocessor_config.json", out)
    for unused in out.glob("openvino_mtp_model.*"):
        unused.unlink()
    for part in ("openvino_language_model", "openvino_vision_embeddings_merger_model"):
        store_as_bfloat16(out / f"{part}.xml")


def store_as_bfloat16(file: Path) -> None:
    """The exporter has no BF16, and the CPU would widen FP16 weights inside every matmul."""
    model = ov.Core().read_model(file)
    for node in model.get_ops():
        is_half = node.get_type_name() == "Constant" and node.get_element_type() == ov.Type.f16
        if is_half and len(node.shape) == 2 and min(node.shape) > 1:
            tensor = ov.Tensor(ov.Type.bf16, node.shape)
            tensor.data.view("int16")[:] = torch.tensor(node.data).bfloat16().view(torch.int16).numpy()
            constant = ov.op.Constant(tensor, shared_memory=True)
            constant.friendly_name = node.friendly_name
            node.output(0).replace(constant.output(0))
    model.validate_nodes_and_infer_types()
    new = file.with_stem("new")  # The model still maps the old file.
    ov.save_model(model, new, compress_to_fp16=False)
    for suffix in (".xml", ".bin"):
        new.with_suffix(suffix).replace(file.with_suffix(suffix))


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
