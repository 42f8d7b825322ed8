"""The action plug-in behind every module of the collection. It runs on the control machine."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from ansible import constants, context
from ansible.errors import AnsibleError
from ansible.parsing.mod_args import ModuleArgsParser
from ansible.playbook.conditional import Conditional
from ansible.plugins.action import ActionBase

from remedis.ansible.step import SHARED_OPTIONS, Answer, HostStep, take_turn
from remedis.ansible.variables import AnsibleFleet, plain
from remedis.core.errors import Failure, UsageError
from remedis.core.options import BadOption
from remedis.core.secrets import hide_secrets
from remedis.framework import registry
from remedis.framework.operation import Operation
from remedis.framework.written import step_operation, with_option_names
from remedis.runner.settings import Settings

_LOOP_VARIABLES = ("ansible_loop_var", "ansible_index_var")  # each holds the name of another


class TaskAction(ActionBase):  # type: ignore[misc]
    """Runs one of remedis's tasks for one of Ansible's hosts."""

    task: str
    _requires_connection = False
    _attempts = 0  # Ansible calls `run` again for each retry

    def __init_subclass__(cls) -> None:
        """Load the task while Ansible reads the playbook, so that the process of each host need not."""
        for model in (registry.load(cls.task), Settings):
            model.model_rebuild()
        for slow_starter in ("remedis.inventory.jinja", "remedis.server.wire"):
            import_module(slow_starter)

    def run(self, tmp: None = None, task_vars: Mapping[str, Any] | None = None) -> Answer:
        """Run the task for this host, and return Ansible's result. A UsageError or a Failure gives a failed result.

        The result keeps its diff only under Ansible's --diff. Each call counts as one more attempt at the step.
        The step's changed_when and failed_when are applied to it.
        """
        super().run(tmp, task_vars)
        self._vars = task_vars or {}
        self._attempts += 1
        try:
            answer = take_turn(self._step(), Path(constants.DEFAULT_LOCAL_TMP), self._step_id())
        except (UsageError, Failure) as error:
            return {"changed": False, "failed": True, "msg": hide_secrets(str(error))}
        answer = {name: value for name, value in answer.items() if name != "diff" or self._task.diff}
        if answer["unfinished"] or not answer["skipped"]:
            self._apply_conditions(answer)
        return answer

    def _apply_conditions(self, answer: Answer) -> None:
        """Set `changed` and `failed` in the answer, as changed_when and failed_when say. A bad condition fails it.

        Ansible itself does not test them on a result that has the field `skipped`, even if that is false.
        """
        task = self._task
        for field, conditions in (("changed", task.changed_when), ("failed", task.failed_when)):
            if not conditions:
                continue
            registered = {task.register: _never_rendered(answer, self._templar)} if task.register else {}
            templar = self._templar.copy_with_new_env(available_variables={**self._vars, **registered})
            try:
                answer[field] = self._conditions_hold(conditions, templar)
            except AnsibleError as error:
                answer.update(failed=True, msg=hide_secrets(f"{field}_when: {error}"))
                break
            if field == "failed":
                answer["failed_when_result"] = answer["failed"]
        answer["skipped"] &= not answer["failed"]

    def _step(self) -> HostStep:
        """Return this host's HostStep: the operation, the settings and the fleet, made from Ansible's task.

        Raise UsageError for until or retries on a `redis` step that writes, since a write is never sent again.
        """
        task = self._task
        keywords = {
            "ansible_become": task.become,
            "ansible_become_user": task.become_user,
            "ansible_ssh_user": task.remote_user,
            "ansible_private_key_file": context.CLIARGS.get("private_key_file"),
        }
        operation = self._operation(task.args)
        if self.task == "redis" and operation.needs_confirmation and (task.until or task.retries):
            raise UsageError("a write is never sent again, so until and retries are for reads")
        is_in_step = task.get_play().strategy.endswith("linear") and not task.run_once and self._attempts == 1
        return HostStep(
            host=plain(self._vars["inventory_hostname"]),
            operation=operation,
            settings=self._settings(),
            fleet=AnsibleFleet(self._vars, self._templar_of, keywords),
            item=repr(plain(self._vars.get(self._vars.get("ansible_loop_var", "")))),
            play_hosts=[] if task.run_once else plain(self._vars["ansible_play_hosts"]),
            batch=plain(self._vars["ansible_play_batch"]) if is_in_step else [],
            predict=self._predict,
        )

    def _step_id(self) -> str:
        """Return an id for this step that is the same in all batches of hosts.

        Ansible's uuid is not, since each batch loads an include anew.
        """
        places = [entry.get_path() for entry in self._lineage()]  # without lines, in a file of JSON
        condition = self._task.get_ds().get("when")
        return repr([self._task.get_play()._uuid, places, self.task, self._written, condition])

    def _lineage(self) -> Iterator[Any]:
        """Yield the step, then the blocks and includes around it."""
        entry = self._task
        while entry:
            yield entry
            entry = entry._parent

    @cached_property
    def _written(self) -> dict[str, Any]:
        """The step's options as the playbook has them, with their templates not yet rendered."""
        parser = ModuleArgsParser(task_ds=self._task.get_ds(), collection_list=self._task.collections)
        return dict(parser.parse(skip_action_validation=True)[1])

    def _operation(self, options: Mapping[str, Any]) -> Operation[Any]:
        """Return the remedis task that an Ansible step's options describe, without the options that all tasks share."""
        own = {name: value for name, value in plain(options).items() if name not in SHARED_OPTIONS}
        place = self._task.get_path() or "the step"
        return step_operation(registry.load(self.task), self.task, own, self._written, lambda _: place)

    def _settings(self) -> Settings:
        """Return the step's shared options as Settings, with `check` on in Ansible's check mode and `yes` on otherwise.

        Ansible resolves `limit` to the names of hosts. Raise UsageError if it matches none, or an option is invalid.
        """
        shared = {name: value for name, value in plain(self._task.args).items() if name in SHARED_OPTIONS}
        if "limit" in shared:
            # Ansible's own reading of a pattern keeps to its --limit.
            found = shared["limit"] and self._inventory.get_hosts(shared["limit"], ignore_restrictions=True)
            if not found:
                raise UsageError(f"limit: {shared['limit']!r} matches no host")
            shared["limit"] = ",".join(host.name for host in found)
        shared["check" if self._task.check_mode else "yes"] = True
        try:
            return Settings(**shared)
        except BadOption as bad:
            raise UsageError(with_option_names(str(bad), Settings)) from None

    @property
    def _inventory(self) -> Any:
        """Ansible's own inventory, as the running play has it."""
        return self._task.get_variable_manager()._inventory

    def _templar_of(self, name: str) -> Any:
        """Return Ansible's template engine, with this step's variables on the host `name` and the current loop item."""
        manager, host = self._task.get_variable_manager(), self._inventory.get_host(str(name))
        variables = manager.get_vars(play=self._task.get_play(), host=host, task=self._task)
        of_loop = [*_LOOP_VARIABLES, "ansible_loop", *(self._vars.get(key, "") for key in _LOOP_VARIABLES)]
        variables |= {key: self._vars[key] for key in of_loop if key in self._vars}
        return self._templar.copy_with_new_env(available_variables=variables)

    def _predict(self, name: str) -> Operation[Any] | None:
        """Return the operation that this step would run on the host `name`, or None if it is skipped or not known."""
        templar = self._templar_of(name)
        try:
            if not all(self._conditions_hold(entry.when, templar) for entry in self._lineage()):
                return None
            # The rest comes from module_defaults, and is taken to be the same on all hosts.
            defaults = {key: value for key, value in self._task.args.items() if key not in self._written}
            rendered = templar.template(self._written)
            from_template = rendered.pop("_variable_params", None) or rendered.pop("_raw_params", {})
            omit = templar.available_variables.get("omit", object())  # a plain text, before ansible-core 2.19
            options = defaults | dict(from_template) | rendered
            return self._operation({key: value for key, value in options.items() if value != omit})
        except (AnsibleError, UsageError, TypeError, ValueError):
            return None

    def _conditions_hold(self, conditions: Sequence[Any], templar: Any) -> bool:
        """Return whether all these conditions hold, in old and new releases of Ansible."""
        if hasattr(templar, "evaluate_conditional"):  # since ansible-core 2.19
            return all(map(templar.evaluate_conditional, conditions))
        conditional = Conditional(loader=self._loader)
        conditional.when = conditions
        return bool(conditional.evaluate_conditional(templar, templar.available_variables))


def _never_rendered(answer: Answer, templar: Any) -> Any:
    """Return the answer in a form whose text, such as a key's value, Ansible does not take for a template."""
    if hasattr(templar, "evaluate_conditional"):  # since ansible-core 2.19, plain text is none
        return answer
    return import_module("ansible.utils.unsafe_proxy").wrap_var(answer)
