"""Where a user's `_target_` may lie: in the working folder, or beside their configs."""

import sys
from pathlib import Path
from typing import Any


def allow_own_modules(hydra_config: Any) -> None:
    sources = hydra_config.runtime.config_sources
    folders = [Path(source.path) for source in sources if source.provider == "command-line"]
    for folder in (Path.cwd(), *folders, *(folder.parent for folder in folders)):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
