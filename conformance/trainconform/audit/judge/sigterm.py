"""Does the command end in time when it is pre-empted, and can it go on from there?"""

from trainconform.audit.inject.between_saves import is_exact, restarts_that_train
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import saves_to_sweep
from trainconform.audit.inject.sigterm import SigtermTrials, Trial
from trainconform.audit.judge.kills import kill_during_save
from trainconform.audit.judge.preconditions import require_resuming
from trainconform.audit.judge.violations import SOURCE, AuditViolation, require_finished
from trainconform.audit.runs import CommandRun, Source
from trainconform.audit.steps.progress import lost_work
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.history import Kind
from trainconform.harness.verdict import note, partial, scenario

_SET_A_FLAG = (
    "Let the SIGTERM handler only set a flag. Check it after each step and in every long loop, such as "
    "evaluation; then save and exit."
)


@clause(
    "audit.sigterm",
    Level.STRICT,
    source=SOURCE,
    cost="Slurm and Kubernetes pre-empt with SIGTERM, and kill a job that outlasts the grace period.",
    cure=_SET_A_FLAG,
)
def sigterm(injector: Injector) -> None:
    """Sent SIGTERM at any moment, the command ends within the grace period, and a restart is exact.

    The grace period is 30 s, or `--grace`. All of the command's processes get the signal: inside a save,
    between saves, in its longest silences, and as a restart loads. Training on to the end fails, however
    short the job. With no handler, SIGTERM is a kill, so `audit.kill-during-save` must hold. The longest
    delay and the lost work are reported.
    """
    require_resuming(injector)
    trials = SigtermTrials(injector)
    judge, save = _Judge(injector, trials), saves_to_sweep(injector.baseline)[0]
    inside, *others = trials.operations_to_try(save)
    if not (first := trials.after_operation(inside, save)):
        raise NotRun(f"the run that was to get SIGTERM in save {save.number} did not make that save")
    try:
        if first.sent.is_fatal:
            _check_as_a_kill(injector, judge, first)
        if first.sent.is_handled and (injector.plan.thorough or not _dies_at_once(first)):
            early = injector.baseline.saves[0]
            judge.check_that_it_stops(trials.after_operation(early.last, early))
            judge.check(first)
            # If it first finishes the save as usual, the place in the save makes no difference.
            for index in others if judge.disturbs(first) or injector.plan.thorough else others[:1]:
                judge.check(trials.after_operation(index, save))
            judge.check(trials.as_it_loads())
            for trial in trials.between_saves():
                judge.check(trial)
            for trial in trials.towards_the_stall():
                judge.check_delay(trial)
    finally:
        judge.report_delay()
    judge.report_lost_work()
    if judge.undecided:
        raise NotRun(judge.undecided)
    if trials.missed:
        partial(f"{trials.missed} runs ended before their SIGTERM")
    if trials.resolution > injector.plan.grace:
        partial(f"the moments were up to {trials.resolution:.1f} s apart")


def _dies_at_once(trial: Trial) -> bool:
    """As under torchrun, whose own handler only waits for the ranks that the signal has killed."""
    later = trial.run.history.operations[trial.sent.operations :]
    begins_more = any(each.kind == Kind.CREATE and each.changes for each in later)
    return trial.sent.is_fatal and bool(trial.run.status) and not begins_more


def _check_as_a_kill(injector: Injector, judge: "_Judge", first: Trial) -> None:
    note("the process that saves has no SIGTERM handler, so the signal kills it at once")
    judge.check_delay(first)
    try:
        kill_during_save(injector)
    except AuditViolation as violation:
        violation.scenario = f"with no SIGTERM handler: {violation.scenario}"
        violation.fix = (
            "Make the save survive a kill (see audit.kill-during-save), or catch SIGTERM and exit only "
            "between saves."
        )
        raise
    judge.check(first)


class _Judge:
    def __init__(self, injector: Injector, trials: SigtermTrials) -> None:
        self._injector, self._baseline, self._trials = injector, injector.baseline, trials
        self._grace = injector.plan.grace
        self._lost_steps: list[int] = []
        self._lost_seconds: list[float] = []
        self._outliers: list[Trial] = []
        self.undecided = ""
        self._compares = not (why := self._baseline.why_incomparable()) and all(
            run.status == 0 and is_exact(injector, run) for _, run in restarts_that_train(injector)
        )
        if not self._compares:
            why = why or "a restart after an ordinary save is not exact either; see audit.exact-resume"
            self.undecided = f"it ended in time, but the restarts cannot be judged: {why}"

    def check(self, trial: Trial | None) -> None:
        if trial:
            self.check_delay(trial)
            if not self._has_finished(trial):
                with scenario(f"SIGTERM {trial.where}"):
                    self._check_restart(trial)

    def _has_finished(self, trial: Trial) -> bool:
        """Whether it made every save of an uninterrupted run, and left its result."""
        run, baseline = trial.run, self._baseline
        is_done = run.status == 0 and run.results.keys() >= baseline.recorded.results.keys()
        made = len(baseline.layout.main_files(run.history))
        return is_done and made >= len(baseline.saves) and is_exact(self._injector, run)

    def _saves_after(self, trial: Trial) -> int:
        mains = self._baseline.layout.main_files(trial.run.history)
        return sum(each.version.first_op >= trial.sent.operations for each in mains)

    def disturbs(self, trial: Trial) -> bool:
        """Whether the save that the signal fell in went any other way than usual."""
        baseline, start = self._baseline, trial.sent.operations
        last = next(
            save.last for save in baseline.saves if save.last >= min(start - 1, baseline.saves[-1].last)
        )
        usual, actual = (
            [
                (each.kind, baseline.layout.names.pattern(each.name))
                for each in history.operations[start : last + 1]
            ]
            for history in (baseline.history, trial.run.history)
        )
        return usual != actual

    def check_that_it_stops(self, trial: Trial | None) -> None:
        """`trial` is just after the first save. A short job would end in time even if it took no notice."""
        if not trial:
            self.undecided = "the run that was to get SIGTERM after save 1 did not make that save"
            return
        made, left = self._saves_after(trial), len(self._baseline.saves) - 1
        went_on = trial.run.status in (0, None) and made >= left
        if went_on and left > 1 and (made > 2 or self._has_finished(trial)):
            actual = f"it trained on, and made {made} more saves"
            with scenario(f"SIGTERM {trial.where}"):
                violation = AuditViolation("the command", "it stops", actual, trial.run)
                violation.cause = "the signal is ignored, or nothing acts on what its handler does"
                violation.fix = _SET_A_FLAG
                raise violation
        if went_on and left == 1 and self._has_finished(trial):
            self.undecided = "with two saves, stopping at the next one looks the same as ignoring SIGTERM"
        self.check(trial)

    def check_delay(self, trial: Trial) -> None:
        if trial.sent.has_ended and trial.sent.delay <= self._grace:
            return
        again = self._trials.again(trial)
        if not again or (again.sent.has_ended and again.sent.delay <= self._grace):
            self._outliers.append(trial)
            self.undecided = f"after SIGTERM {trial.where}, it outlasted the grace period in one of two runs"
            return
        trial = min(trial, again, key=lambda each: each.sent.delay)
        actual = f"it {'ended' if trial.sent.has_ended else 'had not ended'} {trial.sent.delay:.2f} s later"
        with scenario(f"SIGTERM {trial.where}"):
            violation = AuditViolation("the command", f"it ends within {self._grace:g} s", actual, trial.run)
            violation.cause, violation.fix = self._cause_of_delay(trial)
            raise violation

    def _cause_of_delay(self, trial: Trial) -> tuple[str, str]:
        """Which took most of the time: getting to a save, making it, or exiting."""
        run, sent = trial.run, trial.sent
        files = [x for x in self._baseline.layout.saved_files(run.history) if x.finished >= sent.operations]
        quickest = min(each.sent.delay for each in self._trials.done)
        elsewhere = f"; at another moment it ends in {quickest:.2f} s" if quickest < sent.delay / 2 else ""
        if not files:
            return (f"it does not act on the signal there{elsewhere}", _SET_A_FLAG) if elsewhere else ("", "")
        began = max(_time_of(run, min(each.version.first_op for each in files)) - sent.seconds, 0)
        saved = _time_of(run, max(each.finished for each in files)) - sent.seconds
        if began > sent.delay / 2:
            return f"it only begins to save {began:.2f} s after the signal{elsewhere}", _SET_A_FLAG
        if saved < sent.delay / 2:
            return (
                f"it has saved {saved:.2f} s after the signal, but does not exit",
                "After the last save, exit at once. Do not wait for workers, threads or uploads.",
            )
        if self._saves_after(trial) <= 1:
            return (
                f"saving takes {saved - began:.2f} s",
                "Ask the scheduler for a longer grace period, or exit without a last save.",
            )
        return "", ""

    def _check_restart(self, trial: Trial) -> None:
        injector, baseline, run = self._injector, self._baseline, trial.run
        restart = injector.restart(run.history.end, what="a restart after SIGTERM")
        written = {x for each in run.history.operations[trial.sent.operations :] for x in each.changes}
        read = [name for name in restart.history.reads if name in written]
        read = [name for name in read if baseline.layout.names.family(name) not in baseline.layout.logs]
        try:
            require_finished(restart)
            self._require_no_lost_save(trial, restart)
            if self._compares and (found := baseline.compare(baseline.recorded, restart)).differences:
                if not (read and baseline.ends_elsewhere(restart, baseline.layout)):
                    raise AuditViolation(
                        "the restart's result", "an uninterrupted run's", str(found), restart
                    )
                self.undecided = (
                    "its save on SIGTERM shifts the later saves, so the last checkpoints cannot be compared; "
                    "give --result the final weights of a short run"
                )
        except AuditViolation as violation:
            starts_over = len(baseline.layout.main_files(restart.history)) >= len(baseline.saves)
            if read and trial.at is None and starts_over and len(baseline.saves) > 2:
                violation.cause = f"on SIGTERM it writes {read[0]} before it has loaded the checkpoint"
                violation.fix = "Install the SIGTERM handler after loading, or let it only set a flag."
            elif read:
                violation.cause = f"the restart reads {read[0]}, which the command wrote after the signal"
                violation.fix = (
                    "Save on SIGTERM only between steps, never in the handler, and save all the state. "
                    "Inside an epoch, that includes the position in the data."
                )
            elif not trial.sent.is_fatal and trial.in_save and self.disturbs(trial):
                violation.cause = "the signal ends the command in the middle of the save"
                violation.fix = "Let the SIGTERM handler only set a flag, and exit when the save is done."
            raise
        # A signal that comes as the command exits finds nothing left to save.
        if trial.at is not None and (
            read or len(baseline.layout.main_files(run.history)) < len(baseline.saves)
        ):
            self._count_lost_work(trial, restart, bool(read))

    def _require_no_lost_save(self, trial: Trial, restart: CommandRun) -> None:
        """A checkpoint made on SIGTERM matches no save, so count the saves that the restart has to make."""
        baseline, (probed, usual) = self._baseline, self._injector.probe()
        before = [
            x for x in baseline.layout.main_files(trial.run.history) if x.finished < trial.sent.operations
        ]
        finished = probed.number if trial.at is None else len(before) - trial.in_save
        made, made_usually = (len(baseline.layout.main_files(run.history)) for run in (restart, usual))
        resumed = baseline.resume_point(restart)
        least = finished - (probed.number - baseline.resume_point(usual).save)
        if baseline.saves_vary:
            is_lost = least > 0 and not restart.history.reads
        else:
            is_lost = resumed.save < least and made > made_usually + probed.number - finished
        if is_lost:
            expected = f"from save {finished} or later"
            raise AuditViolation("where the restart resumed", expected, str(resumed), restart)

    def _count_lost_work(self, trial: Trial, restart: CommandRun, has_saved: bool) -> None:
        if lost := lost_work(self._baseline.recorded, trial.run, restart):
            self._lost_steps.append(lost.steps)
        saved = [each.finished for each in self._baseline.layout.main_files(trial.run.history)]
        resumed = saved[: self._baseline.resume_point(restart).save][-1:]
        since = _time_of(trial.run, resumed[0]) if resumed else 0
        self._lost_seconds.append(0 if has_saved else max(trial.sent.seconds - since, 0))

    def report_delay(self) -> None:
        done = [each for each in self._trials.done if each not in self._outliers]
        if longest := max(done, key=lambda each: each.sent.delay, default=None):
            delay = f"{'' if longest.sent.has_ended else 'over '}{longest.sent.delay:.2f} s"
            signals = f" of {len(done)}" if len(done) > 1 else ""
            note(f"the longest delay{signals} was {delay}, for SIGTERM {longest.where}")

    def report_lost_work(self) -> None:
        if self._lost_steps and len(self._lost_steps) == len(self._lost_seconds):
            steps = max(self._lost_steps)
            note(f"lost work: up to {steps} step{'s' * (steps > 1)}" if steps else "lost work: no step")
        elif any(self._lost_seconds):
            note(f"lost work: all since the last save, up to {max(self._lost_seconds):.2f} s")
        elif self._lost_seconds and any(each.sent.is_handled for each in self._trials.done):
            note("lost work: none was seen, since the command saves before it ends")


def _time_of(run: CommandRun, operation: int) -> float:
    marks = (each for each in run.marks if each.source == Source.OPERATION and each.count > operation)
    return next((each.seconds for each in marks), run.seconds)
