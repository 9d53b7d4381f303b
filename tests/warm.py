"""What the fork server does once, so that no process which it starts has to."""

import gc
import io
from importlib import import_module

from hydra import compose, initialize_config_dir
from matplotlib.figure import Figure

from lightning_collate.config_folder import CONFIG_FOLDER

MODULES = [
    "faster_coco_eval",
    "hypothesis",
    "lightning_collate.app.launching",
    "lightning_collate.app.main",
    "lightning_collate.datamodules.detection.datamodule",
    "lightning_collate.datamodules.mixup.datamodule",
    "lightning_collate.datamodules.rnn",
    "lightning_collate.datamodules.seq2seq",
    "lightning_collate.models.detection",
    "lightning_collate.models.rnn",
    "lightning_collate.models.seq2seq",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
]
for name in MODULES:
    import_module(name)

with initialize_config_dir(str(CONFIG_FOLDER), version_base="1.3"):  # finds plugins, builds parsers
    compose("train", ["datamodule=rnn", "+a=[{b:1.5}]"], return_hydra_config=True)
figure = Figure(layout="constrained")  # loads the fonts
figure.add_subplot(title="warm")
figure.savefig(io.BytesIO())

# A child's garbage collector would otherwise walk, and so copy, all of this.
gc.collect()
gc.freeze()
