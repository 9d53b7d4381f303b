"""Writes a classifier as ONNX, and checks that the file gives its logits."""

import copy
import logging
import warnings
from pathlib import Path

import torch
from torch import nn

from lightning_collate.errors import InputError
from lightning_collate.extras import import_extra


def write_onnx(model: nn.Module, shape: tuple[int, ...], path: Path) -> None:
    """The file takes `images`, any number of this `shape`, and gives `logits`."""
    needed_by = f"weights.pt is written, but {path.name}"
    *_, runtime = (import_extra(name, "onnx", needed_by) for name in ("onnxscript", "onnxruntime"))
    model = copy.deepcopy(model).cpu().float().eval()
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                (images[:2],),
                path,
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                external_data=False,
                verbose=False,
            )
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        [logits] = session.run(None, {"images": images.numpy()})
        with torch.no_grad():
            expected = model(images)
        tolerance = 1e-3 * max(1, float(expected.abs().max()))
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=tolerance)
    except Exception as error:  # the exporter and the runtime each have many kinds
        path.unlink(missing_ok=True)
        reason = " ".join(str(error.__cause__ or error).split()[:60])
        raise InputError(f"{needed_by} could not be: {reason}") from error
    finally:
        exporter.setLevel(level)
