"""Digests of the code and the model files that a config names, to notice that they have changed."""

import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path

from hydra.utils import get_object

from lightning_collate.app.data_digests import Digests, is_hashable_file
from lightning_collate.app.identity import Identity
from lightning_collate.datamodules.subclassing import users_classes
from lightning_collate.files import file_digest

log = logging.getLogger(__name__)

FileDigest = Callable[[Path], str]


def code_digests(identity: Identity, digest_of: FileDigest = file_digest) -> Digests:
    digests: Digests = {}
    for key, value in identity.items():
        if key.endswith("._target_"):
            for name in _modules_of(value):
                if digest := _module_digest(name):
                    digests[f"the code of {name}"] = digest
        elif key.startswith("model.") and is_hashable_file(value):
            digests[f"the file at {key}"] = digest_of(Path(value))
    return digests


def warn_of_changed_code(
    then: Digests | None, identity: Identity, digest_of: FileDigest = file_digest
) -> None:
    """No refusal: people mend a fault and then go on."""
    if then:
        for part, digest in code_digests(identity, digest_of).items():
            if then.get(part, digest) != digest:
                _warn(part)


def _modules_of(target: str) -> list[str]:
    """Those that define it and its base classes, apart from ours and Lightning's."""
    try:
        found = get_object(target)
    except ImportError:  # it may be installed on the cluster's nodes only
        return []
    definitions = users_classes(found) if isinstance(found, type) else [found]
    return [getattr(each, "__module__", "") for each in definitions]


@functools.cache  # a process goes on with the code that it imported, whatever is edited later
def _module_digest(name: str) -> str | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return file_digest(Path(file)) if file and is_hashable_file(file) else None


@functools.cache
def _warn(part: str) -> None:
    log.warning(
        "Warning: %s has changed, and what was trained before that is kept. To train anew, leave "
        "out resume=true.",
        part,
    )
