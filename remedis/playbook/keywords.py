"""Reading a playbook's keywords, and saying what is wrong with one."""

from collections.abc import Collection

from remedis.core.documents import Map
from remedis.core.errors import UsageError
from remedis.core.options import as_written
from remedis.core.text import did_you_mean
from remedis.inventory.templating import Definition, definitions
from remedis.playbook.model import INVENTORY_ONLY, LOCAL_STEPS, Inherited, conditions_of, operation_of, step_names

_ANSIBLE_KEYWORDS = frozenset(
    """
    action always any_errors_fatal args async become become_exe become_flags become_method become_user block
    changed_when check_mode collections connection debugger delay delegate_facts delegate_to diff environment
    fact_path failed_when force_handlers gather_subset gather_timeout handlers ignore_errors ignore_unreachable
    import_playbook import_role import_tasks include include_role include_tasks include_vars listen local_action
    loop_control max_fail_percentage module_defaults no_log notify order poll port post_tasks pre_tasks remote_user
    rescue retries roles run_once strategy throttle timeout until vars_files vars_prompt when
    """.split()  # noqa: SIM905
)


def option_names(task: str) -> Collection[str]:
    """Return the names of the options that a step of this task takes."""
    return LOCAL_STEPS[task] if task in LOCAL_STEPS else operation_of(task).model_fields


def require_known(source: Map, known: Collection[str], complaint: str) -> None:
    """Raise UsageError for the first key of `source` that is not in `known`, with the likely cause.

    `complaint` stands before the key in the general message, such as "a play has no keyword".
    """
    if not (unknown := source.keys() - known):
        return
    key = min(unknown, key=source.lines.__getitem__)
    task = next((name for name in source if name in step_names() or name in LOCAL_STEPS), None)
    if task and key in option_names(task):
        raise UsageError(f"{source.place(key)}: {key} is an option of {task}: indent it further than {task}")
    if key in _ANSIBLE_KEYWORDS or key.startswith("with_"):
        cure = "; use loop" if key.startswith("with_") else " here"
        raise UsageError(f"{source.place(key)}: remedis does not support Ansible's {key}{cure}")
    raise UsageError(f"{source.place(key)}: {complaint} {key}.{did_you_mean(key, known)}")


def inherit(around: Inherited, source: Map) -> Inherited:
    """Return `around` with the keywords of `source`, a play, block, import or step, added to it.

    Tags and `when` accumulate. `vars`, ignore_errors, check_mode and run_once override the outer values.
    """
    names = [name for name in ("ignore_errors", "check_mode", "run_once") if name in source]
    return Inherited(
        around.tags | tags_of(source),
        around.conditions + conditions_of(source, "when"),
        around.variables | variables_of(source),
        around.switches | {name: Definition(source[name], source.place(name)) for name in names},
        around.files,
    )


def texts_of(source: Map, key: str) -> list[str]:
    """Return a keyword's value or values as a list of texts, which is empty if the keyword is missing."""
    value = source.get(key)
    try:
        return [as_written(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
    except ValueError as error:
        raise UsageError(f"{source.place(key)}: {key}: {error}") from None


def text_of(source: Map, key: str) -> str | None:
    """Return a keyword's value as text, or None if it is missing. Raise UsageError for a list."""
    if isinstance(source.get(key), list):
        raise UsageError(f"{source.place(key)}: {key} takes one value, not a list")
    return next(iter(texts_of(source, key)), None)


def tags_of(source: Map) -> frozenset[str]:
    """Return the tags, split at commas. Refuse a template, and `always` or `never` with capitals."""
    tags = frozenset(tag.strip() for listed in texts_of(source, "tags") for tag in listed.split(","))
    # Either would let a step run that was meant to be held back.
    for tag in sorted(tags):
        if "{{" in tag or "{%" in tag:
            raise UsageError(f"{source.place('tags')}: a tag cannot be a template; use when")
        if tag.lower() in ("always", "never") and not tag.islower():
            raise UsageError(f"{source.place('tags')}: write the tag {tag} as {tag.lower()}")
    return tags


def variables_of(source: Map) -> dict[str, Definition]:
    """Return what `vars` defines. Refuse a variable that has an effect only in the inventory."""
    if not isinstance(variables := source.get("vars"), Map | None):
        raise UsageError(f"{source.place('vars')}: vars takes `name: value` lines")
    for name in variables or ():
        if INVENTORY_ONLY.fullmatch(name):
            raise UsageError(f"{source.place('vars')}: {name} has an effect only in the inventory; move it there")
    return definitions(variables) if variables else {}
