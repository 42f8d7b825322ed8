"""Turns a playbook's scheduled plays into jobs."""

import getpass
import json
import os
import re
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from remedis.core.cron import next_runs
from remedis.core.errors import Failure, MissingEnvironment, UsageError
from remedis.core.options import Folder, Metavar, Text, flag
from remedis.core.results import Diff, Report, Result, Table
from remedis.core.text import did_you_mean, is_secret
from remedis.inventory.host import LOCALHOST, FileAccess
from remedis.inventory.urls import host_from_url
from remedis.playbook.book import Book
from remedis.playbook.model import Play
from remedis.playbook.options import PlayOptions
from remedis.playbook.validation import validate
from remedis.runner.observer import Observer
from remedis.runner.settings import Settings
from remedis.schedule.installer import Installer
from remedis.schedule.jobs import VAULT_PASSWORD_IN_POD, Format, ScheduledJob, job_name
from remedis.schedule.pod_files import PodFiles
from remedis.server.machine import Machine
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.state.folder import State

_HOW_TO_START = {
    "systemd": "copy its files to /etc/systemd/system and enable the timer",
    "cron": "copy its file to /etc/cron.d",
    "kubernetes": "give its file to kubectl apply",
}
_DEFAULT_RUNTIME = 3600.0
_DURATIONS = {"budget", "max_lag", "max_runtime", "timeout", "recover_for"}


class ScheduleOptions(PlayOptions):
    """Turn each play that has a `schedule` into a job for systemd, cron or Kubernetes.

    The job runs the play with --yes and with the shared flags given here. It cannot overlap itself, stops at
    --max-runtime (default: 1h), and holds no secret: it reads those from /etc/remedis/env, or from a Secret.
    Without --out or --install, the files are only shown.
    """

    format: Format = Field("systemd", description="The scheduler to write jobs for.")
    out: Folder | None = Field(None, description="Write the files here. With --install: in place of the usual folder.")
    install: bool = Field(False, description="Put the files in place, and start the timer.")
    on: Annotated[Text, Metavar("HOST")] | None = Field(
        None, description="With --install: on this inventory host's machine, which needs the same files and paths."
    )
    program: Annotated[Text, Metavar("PATH")] | None = Field(None, description="The job's remedis (default: this one).")
    user: Text | None = Field(None, description="Who runs the job (default: you).")
    image: Text = Field("remedis:latest", description="With --format kubernetes: the container image.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuse --install for Kubernetes, --on without --install, --notify, and a --var that may be a secret."""
        if self.install and self.format == "kubernetes":
            raise ValueError(
                "remedis does not talk to Kubernetes; write the CronJob with --out, and `kubectl apply` it"
            )
        if self.notify:
            raise ValueError(
                "a --notify URL holds a token, and a job holds no secret; put REMEDIS_NOTIFY in its environment"
            )
        if self.on and not self.install:
            raise ValueError("--on goes with --install")
        for name, value in self.var.items():
            if is_secret(name) or "://" in str(value):
                raise ValueError(
                    f"--var {name} may be a secret, and a job holds none; use lookup('env', ...) in the playbook"
                )
        return self


class Scheduler:
    """Makes a job of each scheduled play, and shows, writes or installs it."""

    def __init__(self, options: ScheduleOptions, settings: Settings, observer: Observer) -> None:
        """Load the playbook and its inventory. Raise UsageError if they are invalid."""
        self._options = options
        self._settings = settings
        self._observer = observer
        self._book = Book(options, settings)
        self._network = Network(settings.timeout)
        self._report = Report(settings.check)

    def run(self) -> Report:
        """Show, write or install the job of each scheduled play, and return a report with a result for each.

        A Failure of one job becomes its failed result, and the others go on. An invalid playbook raises UsageError.
        """
        jobs = self._jobs()
        self._observer.task("schedule", self._settings.check)
        try:
            for job, files in jobs:
                result = Result("schedule", self._options.on or LOCALHOST)
                try:
                    self._place(job, files, result)
                except Failure as failure:
                    result.status = "failed"
                    result.message = f"{job.name}: {failure}"
                self._report.results.append(result)
                self._observer.result(result, False)
        finally:
            self._network.close()
        return self._report

    def _jobs(self) -> list[tuple[ScheduledJob, dict[str, str]]]:
        """Validate the playbook, and return each scheduled play's job with its files.

        Raise UsageError if no play has a schedule, or a scheduled one has no host or no name of its own.
        If a missing environment variable keeps the validation from finishing, add a warning to the report and go on.
        """
        options, book = self._options, self._book
        self._validate_hosts()
        if not (plays := [play for play in book.plays if play.schedule]):
            raise UsageError(f'no play of {options.file} has a schedule, such as `schedule: "30 3 * * *"`')
        try:
            validate(book)
        except MissingEnvironment as error:
            self._report.warnings.append(f"the playbook is not fully checked, and the job will need this: {error}")
            self._observer.warning(self._report.warnings[-1])
        jobs = []
        for play in plays:
            if sum(job_name(other.name) == job_name(play.name) for other in book.plays) > 1:
                raise UsageError(f"{play.source.place('name')}: a scheduled play needs a name of its own")
            if not book.hosts(play):
                raise UsageError(f"{play.source.place('hosts')}: {play.name} would run on no host; see --only")
            try:
                job = self._job(play)
                jobs.append((job, job.files(options.format)))
            except ValueError as error:
                raise UsageError(f"{play.source.place('schedule')}: {error}") from None
        return jobs

    def _validate_hosts(self) -> None:
        """Raise UsageError for a --url with a password, or an --on host that is unknown or has no file access."""
        options, book = self._options, self._book
        for url in self._settings.url:
            self._require_no_password(url)
        if options.on and options.on not in book.fleet.names:
            raise UsageError(
                f"--on: the inventory has no host {options.on}.{did_you_mean(options.on, book.fleet.names)}"
            )
        if options.on and not book.fleet.host(options.on).file_access:
            raise UsageError(f"--on: {options.on} needs ansible_connection or ansible_user")

    def _require_no_password(self, url: str) -> None:
        """Raise UsageError if the URL holds a password.

        A lone word before the @ may be a user name or a password, so this logs in to find out which.
        """
        host = host_from_url(url)
        cure = (
            "a job holds no secret: take the password out of --url, and put REDISCLI_AUTH in its environment. "
            "Write a user name as redis://USER:@host"
        )
        if host.text("redis_password"):
            raise UsageError(cure)
        if host.username_is_guess:  # only a login shows that the word is a user name
            try:
                with closing(Session(self._network)) as session:
                    session.connect(host.endpoint).connect()
            except Failure:
                raise UsageError(cure) from None

    def _job(self, play: Play) -> ScheduledJob:
        """Return the scheduled job for a play. Raise UsageError if its user's name is not valid.

        It has the play's schedule, the `remedis play` command, the present folder, the user and the time limit.
        """
        options = self._options
        remote = self._book.fleet.host(options.on).file_access if options.on else None
        user = options.user or (remote and remote.ssh and remote.ssh.user) or getpass.getuser()
        if not re.fullmatch(r"\w[\w.-]*", user):
            raise UsageError(f"--user: {user!r} is not a user's name")
        pod_files = PodFiles(options.file) if options.format == "kubernetes" else None
        flags = self._flags(play, pod_files)
        return ScheduledJob(
            name=job_name(play.name),
            title=play.name,
            schedule=str(self._book.render(play, "schedule", play.schedule)),
            command=self._command(flags),
            folder=str(Path.cwd()),
            user=user,
            seconds=round(flags["max_runtime"]),
            image=options.image,
            system_wide=bool(remote) or os.geteuid() == 0 or not options.install,
            other_files=tuple(pod_files.sources) if pod_files else (),
        )

    def _flags(self, play: Play, pod_files: PodFiles | None) -> dict[str, Any]:
        """Return the flags for the job's `remedis play`, by option name: those given here, plus --only for the play.

        For Kubernetes, paths are those in the pod, and `pod_files` gives each @FILE its own.
        Warn if the job needs folders there, which a ConfigMap cannot hold.
        """
        options, settings = self._options, self._settings
        in_pod = options.format == "kubernetes"
        shared = sorted(settings.model_fields_set - {"check", "yes", "ask_vault_pass"})
        flags = {name: getattr(settings, name) for name in shared}
        flags["max_runtime"] = settings.max_runtime or _DEFAULT_RUNTIME
        if inventory := self._book.fleet.source.get("inventory"):
            flags["inventory"] = "/config/inventory" if in_pod else Path(inventory).absolute()
        flags["vault_password_file"] = self._password_files(in_pod)
        if in_pod or settings.state_dir or os.environ.get("REMEDIS_STATE_DIR"):
            flags["state_dir"] = "/state" if in_pod else State(settings.state_dir).folder
        flags |= {"only": play.name, "tags": options.tags, "skip_tags": options.skip_tags}
        variables = options.var
        if pod_files:
            variables = {pod_files.in_pod(name): value for name, value in variables.items()}
            if flags.get("limit"):
                flags["limit"] = ",".join(map(pod_files.in_pod, flags["limit"].split(",")))
        flags["var"] = tuple(
            f"{name}={value}" if isinstance(value, str) else json.dumps({name: value})
            for name, value in variables.items()
        )
        if pod_files and (
            len(self._book.loader.texts) > 1 or Path(inventory or "none").is_dir() or pod_files.has_folders
        ):
            self._observer.warning(
                "a ConfigMap holds no folders: copy the repository to /config in the image, and drop that volume"
            )
        return flags

    def _command(self, flags: dict[str, Any]) -> list[str]:
        """Return the words of the job's `remedis play --yes` command with these flags."""
        options = self._options
        if options.format == "kubernetes":
            command = [options.program or "remedis", "play", f"/config/{options.file.name}", "--yes"]
        else:
            program = [options.program] if options.program else [sys.executable, "-m", "remedis"]
            command = [*program, "play", str(options.file.absolute()), "--yes"]
        for name, value in flags.items():
            values = value if isinstance(value, tuple) else [value]
            command += [_as_word(name, each) for each in values]
        return command

    def _password_files(self, in_pod: bool) -> tuple[Path, ...]:
        """Return the paths of the vault's password files for the job. With `in_pod`, return the path in Kubernetes.

        The job never gets a password itself, so raise UsageError if the vault's password is in no file.
        """
        sources = self._book.fleet.vault.sources
        files = tuple(dict.fromkeys(source.path.absolute() for source in sources if source.path))
        if sources and not files:
            raise UsageError("a job cannot ask for the vault password; give --vault-password-file")
        return (Path(VAULT_PASSWORD_IN_POD),) if in_pod and files else files

    def _place(self, job: ScheduledJob, files: dict[str, str], result: Result) -> None:
        """Show, write or install a job's files, as --out and --install ask. `files` has each file's text by its name.

        Fill `result` with the diffs, the status and the next run times. An install's changes go to the audit log.
        """
        options, check = self._options, self._settings.check
        now = datetime.now(UTC) if options.format == "kubernetes" else datetime.now().astimezone()
        runs = [[f"{run:%a %Y-%m-%d %H:%M}"] for run in next_runs(job.schedule, now.replace(tzinfo=None))]
        result.tables.append(Table("next_runs", {"next_run": "text"}, runs))
        zone = "UTC" if options.format == "kubernetes" else "the machine's own time"
        result.message = f"{job.name} runs at {job.schedule}, in {zone}"
        if not (options.out or options.install):
            result.diffs = [Diff(name, [f"--- {name}", *text.splitlines()]) for name, text in files.items()]
            return
        access = self._book.fleet.host(options.on).file_access if options.on else None
        machine = Machine((access or FileAccess(None, None)).shell(self._network))
        installer = Installer(machine, options.format, options.out, check)
        if options.install:
            inventory = [word.partition("=")[2] for word in job.command if word.startswith("--inventory=")]
            installer.require([job.command[0], str(options.file.absolute()), job.folder, *inventory])
        try:
            installer.write(job, files, result)
            if options.install:
                installer.start(job, result)
            else:
                result.message += f", once you {_HOW_TO_START[options.format]}"
        finally:  # an install that fails halfway has changed files too
            if options.install and not check and result.changes:
                self._audit(result)
        result.status = "changed" if result.changes else "ok"

    def _audit(self, result: Result) -> None:
        """Write the result's changes to the audit log."""
        state = State(self._settings.state_dir)
        state.prepare()
        for change in result.changes:
            entry = {"subject": change.subject, "before": change.before, "after": change.after}
            state.audit("schedule", result.host, entry)


def _as_word(name: str, value: Any) -> str:
    """Return an option as one word of a command line: --name=value, or --name for True. A duration gets its `s`."""
    if name in _DURATIONS:
        seconds = f"{value:.6f}".rstrip("0").rstrip(".")
        return f"{flag(name)}={seconds}s"
    return flag(name) if value is True else f"{flag(name)}={value}"
