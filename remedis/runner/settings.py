"""The flags that all tasks share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from remedis.core.options import (
    Duration,
    File,
    Folder,
    Metavar,
    Options,
    Period,
    Positive,
    Repeated,
    Text,
    Url,
    as_typed,
)
from remedis.inventory.fleet import Fleet
from remedis.inventory.vault import PasswordSource


class Settings(Options):
    """Which hosts to work on, whether to write, and at what pace."""

    inventory: Annotated[File, Metavar("PATH")] | None = Field(
        None,
        description="An Ansible inventory (default: $REMEDIS_INVENTORY, then ./inventory, then ansible.cfg's).",
    )
    url: Repeated[Url] = Field(
        (),
        repr=False,
        description="A server without an inventory: redis://, rediss:// or unix://. Repeatable. "
        "REDISCLI_AUTH can give the password.",
    )
    limit: Annotated[Text, Metavar("PATTERN")] | None = Field(
        None, description="An Ansible host pattern: cache, a:b, a:&b, a:!b, web*."
    )
    vault_password_file: Repeated[File] = Field(
        (), description="A file with a vault's password, or a script that prints it. Repeatable."
    )
    ask_vault_pass: bool = Field(False, description="Ask for the vault's password.")
    check: bool = Field(False, description="Show the plan and write nothing. --dry means the same.")
    save_plan: File | None = Field(None, description="As --check, and save the plan to this file for `apply`.")
    allow_touch: bool = Field(
        False, description="Before Redis 7.2: let a plan read inside keys, which resets their idle time."
    )
    yes: bool = Field(False, description="Go ahead with work that removes or moves data, without asking.")
    forks: Positive = Field(16, description="How many hosts to work on at once.")
    serial: Positive | None = Field(None, description="Roll through N hosts at a time; stop at the first failure.")
    budget: Period = Field(as_typed("2ms"), description="The longest that one batch should hold a server.")
    duty: Annotated[Positive, Field(le=100), Metavar("PERCENT")] = Field(
        50, description="The share of a server's time that remedis may use; 100 never rests."
    )
    max_lag: Period = Field(as_typed("1s"), description="Wait while a replica is further behind than this.")
    pause_file: File | None = Field(None, description="Wait while this file exists.")
    max_runtime: Period | None = Field(None, description="Stop cleanly after this long, with exit 4.")
    timeout: Period = Field(as_typed("3s"), description="How long a host may take to answer at first.")
    recover_for: Duration = Field(
        as_typed("60s"), description="How long to keep trying after a lost connection or a failover."
    )
    state_dir: Folder | None = Field(
        None,
        description="For journals, cursors and the audit log "
        "(default: $REMEDIS_STATE_DIR, then the user's state folder).",
    )

    @model_validator(mode="before")
    @classmethod
    def _saving_a_plan_is_a_check(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Turn --check on if --save-plan is given."""
        return {**given, "check": True} if given.get("save_plan") else given

    @model_validator(mode="after")
    def _one_source_of_hosts(self) -> Self:
        """Refuse --inventory together with --url."""
        if self.inventory and self.url:
            raise ValueError("give --inventory or --url, not both")
        return self

    def fleet(self, playbook_dir: Path | None = None) -> Fleet:
        """Return the fleet of --inventory or --url, with the vault passwords."""
        passwords = [PasswordSource(path) for path in self.vault_password_file]
        if self.ask_vault_pass:
            passwords.append(PasswordSource(None))
        return Fleet(self.inventory, self.url, playbook_dir, passwords)

    def on_fleet(self, flags: Mapping[str, Any]) -> Self:
        """Return a copy that selects an earlier run's hosts, by the inventory, URLs and limit in that run's `flags`.

        An --inventory, --url or --limit that the operator has given now takes precedence.
        """
        earlier = Settings(**flags)
        update: dict[str, Any] = {} if self.url else {"limit": self.limit or earlier.limit}
        if not (self.inventory or self.url):
            update |= {"inventory": earlier.inventory, "url": earlier.url}
        changed = self.model_copy(update=update)
        changed.model_fields_set.difference_update(update.keys() - self.model_fields_set)
        return changed

    @property
    def narrowed(self) -> bool:
        """Whether the operator has given --limit. A limit taken over from an earlier run does not count."""
        return "limit" in self.model_fields_set
