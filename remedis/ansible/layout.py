"""The files of the collection, which the wheel holds.

Ansible wants a file for each module. Each of these only names its task, so the build needs no library of remedis.
"""

import json
from pathlib import Path

from remedis import __version__
from remedis.framework.registry import BUILT_IN

FOLDER = "ansible_collections/remedis/redis"
_ACTION = """\
from remedis.ansible.action import TaskAction


class ActionModule(TaskAction):
    task = {task!r}
"""
_MODULE = '''\
DOCUMENTATION = """
module: {module}
short_description: {summary}
extends_documentation_fragment: remedis.redis.tasks.{module}
"""
'''
_FRAGMENTS = "from remedis.ansible.pages import ModuleDocFragment\n"


def write_collection(root: Path) -> None:
    """Write the collection below `root`. Ansible finds it if `root` is on sys.path."""
    for name, text in _files().items():
        path = root / FOLDER / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _files() -> dict[str, str]:
    """Return the text of each file of the collection, by its path."""
    tasks = {task.replace("-", "_"): task for task in BUILT_IN}
    about = {"namespace": "remedis", "name": "redis", "version": __version__, "dependencies": {}}
    runtime = {"requires_ansible": ">=2.17", "action_groups": {"all": list(tasks)}}
    files = {
        "MANIFEST.json": json.dumps({"format": 1, "collection_info": about}),
        "meta/runtime.yml": json.dumps(runtime),
        "plugins/doc_fragments/tasks.py": _FRAGMENTS,
    }
    for module, task in tasks.items():
        files[f"plugins/action/{module}.py"] = _ACTION.format(task=task)
        files[f"plugins/modules/{module}.py"] = _MODULE.format(module=module, summary=repr(BUILT_IN[task]))
    return files
