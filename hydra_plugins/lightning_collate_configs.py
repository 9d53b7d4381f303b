"""Offers lightning_collate's `datamodule` group to any Hydra app. It must not import torch."""

from typing import Any

from hydra._internal.core_plugins import file_config_source
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from lightning_collate.config_folder import CONFIG_FOLDER

SCHEME = "lightning-collate"
GROUP = "datamodule"


class LightningCollateSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # Appended, so that an app's own config of the same name wins.
        search_path.append("lightning_collate", f"{SCHEME}://{CONFIG_FOLDER}")


class DataModuleConfigs(file_config_source.FileConfigSource):
    """Our config folder, with every other group hidden."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def is_group(self, config_path: str) -> bool:
        return config_path.strip("/") in ("", GROUP)

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith(f"{GROUP}/") and super().is_config(config_path)

    def list(self, config_path: str, results_filter: Any) -> Any:
        names = super().list(config_path, results_filter)
        return names if config_path else [name for name in names if name == GROUP]
