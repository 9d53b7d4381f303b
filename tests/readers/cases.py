"""Small generated data sets, and a way to follow a refusal's advice as a user would."""

import re
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from lightning_collate.app.overrides import hydra_spelling
from lightning_collate.errors import InputError

THINGS = ("kettle", "lamp", "ladder", "bucket", "fence", "wagon", "basket")


def text(n):
    return f"the {THINGS[n % 7]} from shelf {n} is {('broken', 'splendid')[n % 2]}"


def table(numbers, header="text,label", row=lambda n: f"{text(n)},{n % 2}"):
    return "".join(f"{line}\n" for line in ([header] if header else []) + list(map(row, numbers)))


def sizes(datamodule):
    return {split: len(dataset) for split, dataset in datamodule.datasets.items()}


def total(datamodule):
    return sum(sizes(datamodule).values())


def warned(datamodule):
    return "\n".join(datamodule.prepared_data.warnings)


def advice(message):
    """The options of each way out that a message offers, through a shell's and Hydra's parsers."""
    choices = []
    for line in re.findall("`([^`]*)`", message):
        parsed = OverridesParser.create().parse_overrides(shlex.split(line))
        options = {o.key_or_group.removeprefix("datamodule."): o.value() for o in parsed}
        choices.append(OmegaConf.to_container(OmegaConf.create(options), resolve=True))
    return choices


def ways_out(kind, match, **options):
    """Require a refusal, and give the DataModule that each piece of its advice leads to."""
    with hydra_spelling():
        with pytest.raises(InputError, match=match) as refusal:
            kind(**options).prepare_data()
        found = [kind(**options | choice) for choice in advice(str(refusal.value))]
    assert found
    for datamodule in found:
        datamodule.prepare_data()
    return found


def told(datamodule):
    return "\n".join(datamodule.prepared_data.notes["choices"])
