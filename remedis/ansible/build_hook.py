"""The step of the build that adds the collection to a wheel, and to an editable install."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CollectionHook(BuildHookInterface):  # type: ignore[type-arg]
    """Writes the collection into a temporary folder, from which hatchling takes it."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Write the Ansible collection to a temporary folder, and add it to the wheel."""
        sys.path.insert(0, self.root)  # remedis is not installed while it is built
        from remedis.ansible.layout import FOLDER, write_collection

        self._folder = TemporaryDirectory()
        write_collection(Path(self._folder.name))
        build_data["force_include"][f"{self._folder.name}/{FOLDER}"] = FOLDER

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the temporary folder of the collection."""
        self._folder.cleanup()
