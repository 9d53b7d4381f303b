"""What `mode=inspect` draws of boxes."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle


def draw_boxes(datamodule: Any, figure: Figure) -> None:
    samples = (pair for batch in datamodule.train_dataloader() for pair in zip(*batch, strict=True))
    for number, (image, target) in zip(range(1, 7), samples, strict=False):
        axes = figure.add_subplot(2, 3, number)
        axes.imshow(image.permute(1, 2, 0).numpy().clip(0, 1))
        axes.set_axis_off()
        for box, label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True):
            colour, (left, top) = f"C{(label - 1) % 10}", (box[0] - 0.5, box[1] - 0.5)
            size = box[2] - box[0], box[3] - box[1]
            axes.add_patch(Rectangle((left, top), *size, fill=False, color=colour, linewidth=1.5))
            tag = {"facecolor": colour, "pad": 1, "linewidth": 0}
            name = datamodule.classes[label - 1][:24]
            axes.text(left, top, name, color="white", size=7, va="top", bbox=tag, clip_on=True)
