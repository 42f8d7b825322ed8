"""Where a pod finds the files that flags name as @FILE."""

from pathlib import Path, PurePosixPath

from remedis.core.errors import UsageError

_CONFIG = PurePosixPath("/config")


class PodFiles:
    """Gives each @FILE a path in the pod, which starts in another folder than `schedule` does."""

    def __init__(self, playbook: Path) -> None:
        """Start with no files. Their paths in the pod will be relative to the folder of this playbook."""
        self._folder = playbook.parent.resolve()
        self.sources: dict[str, Path] = {}  # the file on this machine, by its path in the pod

    @property
    def has_folders(self) -> bool:
        """Whether a file is in a folder below /config, which a ConfigMap cannot hold."""
        return any(_CONFIG in PurePosixPath(path).parent.parents for path in self.sources)

    def in_pod(self, word: str) -> str:
        """Return an @FILE with its path in the pod, and note that file in `sources`. Return other words as they are.

        A relative path goes under /config, and keeps its folders if it is below the playbook. An absolute path stays,
        since the image or a volume may have it. Raise UsageError if two files would get one path.
        """
        if not word.strip().startswith("@"):
            return word
        given = Path(word.strip()[1:])
        source = given.expanduser().parent.resolve() / given.name
        place = source.relative_to(self._folder) if source.is_relative_to(self._folder) else source.name
        path = str(given if given.is_absolute() else _CONFIG / place)
        if (other := self.sources.setdefault(path, source)) != source:
            raise UsageError(f"{other} and {source} would both be {path} in the pod; rename one")
        return f"@{path}"
