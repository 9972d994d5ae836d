"""Runs clauses against one backend, and gives each its outcome."""

import inspect
import os
import shutil
import time
import traceback
import typing
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainconform.adapters import find_target
from trainconform.backend import NotRun, Unsupported
from trainconform.backend.gaps import explain
from trainconform.backend.part import AdapterError, NoVerdict, absent
from trainconform.clause import Clause, Level
from trainconform.clauses import RUN_CLAUSES
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.clauses.store.scope import why_not_on_a_store
from trainconform.declarations import Declarations
from trainconform.deviations import ClauseDeviations
from trainconform.errors import UsageError
from trainconform.harness import verdict
from trainconform.harness.client import ForkServerClient, GuestClient, StoreAccess
from trainconform.harness.excuses import Excuses
from trainconform.harness.loading import cannot_run
from trainconform.harness.remote import Remote, try_start
from trainconform.harness.verdict import Crash, Remarks, Timeout, Violation
from trainconform.known import read_deviations
from trainconform.result import Outcome, Result
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.on_store import CLIENT_SETTINGS, StoreTraining
from trainconform.settings import Settings
from trainconform.stores import Store, running_store

_NO_VERDICTS = {
    Crash: Outcome.CRASH,
    Timeout: Outcome.TIMEOUT,
    AdapterError: Outcome.ERROR,
    UsageError: Outcome.ERROR,
}


def _takes(check: Callable[[Any], None]) -> Any:
    (parameter,) = inspect.signature(check).parameters.values()
    return parameter.annotation


class Judge:
    """Making one loads the backend and tries its device, or raises `UsageError`. Close it when done."""

    def __init__(
        self, settings: Settings, store: Store | None = None, host: ForkServerClient | None = None
    ) -> None:
        """With `settings.store` it starts a store of its own, unless it is lent one. Likewise a server."""
        self.settings = settings
        users = read_deviations(Path(settings.known)) if settings.known else []
        target = find_target(settings.backend)
        self._with_options: dict[str, Judge | UsageError] = {}
        with ExitStack() as opened:
            if settings.store and store is None:
                store = opened.enter_context(running_store(settings.store))
            self._store = store
            access = (
                StoreAccess(store.kind, store.environment(os.environ) | CLIENT_SETTINGS) if store else None
            )
            if host and settings.backend in host.info.guests:
                self._client: ForkServerClient = GuestClient(target, host)
            else:
                self._client = ForkServerClient(
                    target, settings.device, settings.patience, access, warms_up=True
                )
                opened.callback(self._client.close)
            self.backend = self._client.info
            if store:
                served = f"The store is {store.description}, on loopback."
                self.backend = replace(self.backend, options=[*self.backend.options, served])
            self._declared = Declarations(self.backend)
            path = self.backend.known_deviations
            shipped = read_deviations(path) if path else []
            self._deviations = {
                each: ClauseDeviations(each, shipped + users, self.backend) for each in RUN_CLAUSES
            }
            self._require_device()
            self._opened = opened.pop_all()

    def _require_device(self) -> None:
        """Without it every clause would be `not-run`, one after the other."""
        try:
            try_start(self._client)
        except NoVerdict as failure:
            output = "" if isinstance(failure, NotRun | Unsupported) else self._client.last_output
            reason = f"{failure}\n{output}".strip()
            raise UsageError(cannot_run(self.backend.device, reason)) from None

    def close(self) -> None:
        for judge in self._with_options.values():
            if isinstance(judge, Judge):
                judge.close()
        self._client.close()
        self._opened.close()

    def judge(self, clause: Clause) -> Result:
        began = time.monotonic()
        deviations = self._deviations[clause.id]
        result = deviations.apply(*self._measure(clause, deviations.excuses))
        if result.outcome in (Outcome.VIOLATION, Outcome.KNOWN):
            for name, backend in self._declared.options.get(clause.id, {}).items():
                result = self._with_option(result, clause, name, backend)
        return replace(
            result,
            glue=[] if result.outcome.is_skip else self._declared.touching.get(clause.id, []),
            seconds=round(time.monotonic() - began, 3),
            rerun=self.settings.rerun_command(clause.id),
        )

    def _with_option(self, result: Result, clause: Clause, name: str, backend: str) -> Result:
        if backend not in self._with_options:
            try:
                self._with_options[backend] = Judge(
                    replace(self.settings, backend=backend, known=None), self._store, self._client
                )
            except UsageError as error:
                self._with_options[backend] = error
        judge = self._with_options[backend]
        if isinstance(judge, UsageError):
            tried = Result(clause.id, clause.level, Outcome.ERROR, str(judge))
        else:
            tried, _ = judge._measure(clause, Excuses())
        result = replace(result, incomplete=list(dict.fromkeys(result.incomplete + tried.incomplete)))
        if tried.outcome == Outcome.PASS and not tried.incomplete:
            note = [f"the pass with {name} is based on {tried.partial}"] if tried.partial else []
            return replace(result, passes_with=[*result.passes_with, name], notes=result.notes + note)
        if tried.outcome == Outcome.PASS:
            gave = "no violation, but it did not run in full"
        else:
            gave = ": ".join(filter(None, [tried.outcome, tried.scenario, tried.message]))
        return replace(result, notes=[*result.notes, f"with {name} it gave {gave}"])

    def _measure(self, clause: Clause, excuses: Excuses) -> tuple[Result, Remarks]:
        verdict.take_remarks()
        with verdict.excusing(excuses):
            ending = self._outcome(clause)
        remarks = verdict.take_remarks()
        return ending.with_remarks(remarks), remarks

    def _outcome(self, clause: Clause) -> Result:
        passed = Result(clause.id, clause.level, Outcome.PASS)
        self._client.last_output = ""
        try:
            self._require_applicable(clause)
            self._run(clause.check)
        except Violation as violation:
            return passed.violated(violation, self._client.last_output if violation.see_output else "")
        except NotRun as reason:
            return passed.not_run(reason)
        except Unsupported as reason:
            why = explain(reason, self.backend.name, self.backend.gaps, _takes(clause.check) is Ranks)
            return replace(passed, outcome=Outcome.UNSUPPORTED, **vars(why))
        except Exception as error:
            if isinstance(error, UnboundLocalError) and verdict.has_gone_on():
                return passed.not_run(NotRun("it depends on a scenario that failed with a known deviation"))
            if type(error) not in _NO_VERDICTS:
                message = f"the suite itself failed: {verdict.describe(error)}"
                return replace(passed, outcome=Outcome.ERROR, message=message, output=traceback.format_exc())
            outcome = _NO_VERDICTS[type(error)]
            return replace(passed, outcome=outcome, message=str(error), output=self._client.last_output)
        return passed

    def _require_applicable(self, clause: Clause) -> None:
        if self._store and not self.backend.takes_urls:
            raise absent("stores")
        if self._store and (reason := why_not_on_a_store(clause)):
            raise Unsupported(reason, lacking_in="neither")
        if jobs := self._declared.doing.get(clause.id):
            raise Unsupported(
                f"the framework leaves this to its user: {'; '.join(jobs)}", lacking_in="framework"
            )
        if clause.level == Level.PADDLE and not self.backend.paddle_conventions:
            raise Unsupported(
                f"this is a convention of Paddle's, and {self.backend.name} does not claim to follow those",
                lacking_in="neither",
            )

    def _run(self, check: Callable[[Any], None]) -> None:
        takes = _takes(check)
        folder = self._client.new_folder()
        try:
            if self._store:
                assert takes in (Training, StoreTraining)
                check(StoreTraining(self._client, folder, self._store))
            elif takes in (Training, Ranks):
                check(takes(self._client, folder))
            elif typing.get_origin(takes) is Remote:
                check(Remote(self._client, typing.get_args(takes)[0], folder))
            else:
                Remote(self._client, takes, folder).call(check)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
