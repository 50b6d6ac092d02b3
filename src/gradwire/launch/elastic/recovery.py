"""Decides what an elastic job does about each loss and each change of its hosts.

The supervisor reports events, and calls `advance`, which looks at the present state alone and takes the
next step. So a loss during a recovery, or a host that is dropped and listed again, needs no case of its own.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradwire.job import Role, Slot, number
from gradwire.launch.agents import Agents
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.elastic.capacity import Capacity
from gradwire.launch.elastic.repeated_failures import RepeatedFailures
from gradwire.launch.elastic.sizing import Sizing
from gradwire.launch.elastic.spares import SparePool
from gradwire.launch.processes import Process, ProcessTable
from gradwire.launch.spec import JobSpec
from gradwire.membership.coordinator.registry import GenerationPlan
from gradwire.membership.coordinator.server import Coordinator
from gradwire.membership.records import list_ranks
from gradwire.runtime import clock

# Workers that fail together are not all reported together, and losing all of them costs one restart.
_SIMULTANEOUS_S = 2.0
# How long a late joiner waits for others that are still starting, so that the job pauses only once.
_BATCH_S = 10.0


@dataclass
class _Pause:
    """From the first sign of trouble or change to the next generation."""

    restarts_before: int
    started: float = field(default_factory=time.monotonic)
    losses: list[Process] = field(default_factory=list)
    # The places of lost workers for which a restart has been spent, but no host found yet.
    vacancies: list[Slot] = field(default_factory=list)
    # Whether a server could not be replaced. If every worker is lost too, the whole job starts again instead.
    lacks_server: bool = False
    has_said_it_waits: bool = False
    # Whether nobody could recover in place, so that the first loss has stopped all processes.
    is_whole: bool = False

    @property
    def duration_s(self) -> float:
        return clock.since(self.started)


class RecoveryController:
    """Belongs to the supervisor's thread. Once `verdict` is set the job has failed, for that reason."""

    def __init__(
        self,
        spec: JobSpec,
        cluster: Cluster,
        table: ProcessTable,
        agents: Agents,
        coordinator: Coordinator,
        note: Callable[[str], None],
    ) -> None:
        self.verdict: str | None = None
        # After SIGTERM nobody is started or waited for: the survivors only have to reach a checkpoint.
        self.is_stopping = False
        # The workers of the present generation by rank, lost ones too.
        self.members = list(table.running[Role.WORKER].values())
        self._spec, self._cluster, self._table, self._agents = spec, cluster, table, agents
        self._coordinator, self._note = coordinator, note
        self._capacity = Capacity(spec, cluster, agents, note)
        self._sizing = Sizing(spec, cluster, self._capacity, agents)
        self.spares = SparePool(spec.spares, table, agents, coordinator, note)
        self._failures = RepeatedFailures()
        self._restarts = 0
        self._pause: _Pause | None = None
        # The latest recovery in place, if it came before the first step of this start of the job.
        self._early_pause: _Pause | None = None
        self._has_asked_to_resize = False

    @property
    def is_pending(self) -> bool:
        """Whether a loss is still to be made good."""
        return self.verdict is None and self._pause is not None and bool(self._pause.losses)

    @property
    def _is_starting(self) -> bool:
        """Whether a worker has yet to reach an elastic function. It never does if the script has none."""
        has_returned = any(worker.has_finished for worker in self.members)
        return not has_returned and not all(worker.is_in_loop for worker in self.members)

    def close(self) -> None:
        self._capacity.close()

    def absorb(self, process: Process) -> bool:
        """Takes on a process that has failed. False if its failure is the job's."""
        role = process.slot.role
        if role is Role.FEEDER:
            return self._replace_feeder(process)
        is_looping = any(worker.is_in_loop for worker in self.members)
        is_protected = process.is_newcomer or (process.is_in_loop if role is Role.WORKER else is_looping)
        if self.verdict is not None or not is_protected:
            return False
        if self._is_starting and self._restarts < self._spec.max_restarts:
            return False  # those who are not in the loop yet cannot regroup
        if process.is_newcomer and role is Role.WORKER and not process.is_replacement:
            self._lose_late_joiner(process)
            return True
        pause = self._begin_pause()
        pause.losses.append(process)
        self._dismiss(process)
        self._coordinator.disrupt(f"{process.slot.label} {process.account}")
        if role is Role.SERVER:
            pause.lacks_server = not self._restart(process) or pause.lacks_server
        elif self._cluster.can_change and not self._capacity.is_offered(process.slot.host):
            self._tell(process, "its host has left the job")
            if self._restarts < self._spec.max_restarts:
                pause.vacancies.append(process.slot)
        elif process.was_spare and process.is_newcomer and not process.is_in_loop:
            # It may have been dead already when it was chosen.
            self._note(f"the spare for {process.slot.label} {process.account}; starting another worker")
            pause.vacancies.append(process.slot)
        elif self._spend_restart(process):
            pause.vacancies.append(process.slot)
        else:
            self._tell(process, "it is not replaced")
            self._sizing.write_off(process)
        return True

    def can_start_over(self) -> bool:
        """For a failure that `absorb` has declined. If the restarts have run out, that is the verdict."""
        early = self._early_pause
        if early is not None and any(worker.has_given_up and not worker.step for worker in self.members):
            # The loss came before the first commit was whole, and its restart bought nothing.
            self._restarts = early.restarts_before
        elif not self._is_starting:
            return False
        if self._spec.max_restarts and self._restarts >= self._spec.max_restarts:
            self._fail(self._no_restart_left())
        return self.verdict is None and self._restarts < self._spec.max_restarts

    def start_over(self, cause: Process) -> None:
        """Writes off every process of a job that has been stopped. `advance` then starts it again."""
        self.is_stopping = False
        losses = self._early_pause.losses if self._early_pause else [cause]
        self._pause = _Pause(self._restarts, losses=losses, is_whole=True)
        for process in self._table.processes:
            process.is_dismissed, process.is_forgiven = True, process is not cause

    def advance(self) -> None:
        if self.verdict is not None:
            return
        self._capacity.dial(self._sizing.maximum)
        survivors = [worker for worker in self.members if not worker.is_dismissed]
        if any(worker.arrived_at is not None for worker in survivors):
            self._begin_pause()
        if self._pause is None:
            is_training = all(worker.is_in_loop and worker.ended_at is None for worker in survivors)
            self._tend_spares(is_training=is_training)
            if not is_training:
                return
        if not survivors:
            self._restart_everything()
        elif gone := next((w for w in survivors if w.returncode is not None or w.has_finished), None):
            if not self.is_stopping or any(worker.arrived_at is not None for worker in survivors):
                self._fail(f"{gone.slot.label} has left the elastic loop, so the job cannot recover")
        else:
            self._regroup(survivors)

    def _tend_spares(self, *, is_training: bool) -> None:
        """A spare gets its state from a survivor, so there must be one, and inside the elastic function."""
        can_replace = self._restarts < self._spec.max_restarts and not self.is_stopping
        if self._spec.spares and is_training and can_replace and len(self.members) > 1:
            self.spares.replenish(self.members, self._capacity.slots())
        else:
            self.spares.clear()

    def _regroup(self, survivors: list[Process]) -> None:
        staying, newcomers = self._fill_slots(survivors)
        ready = [newcomer for newcomer in newcomers if newcomer.arrived_at is not None]
        pause = self._pause
        if pause is None:
            first_ready = min((newcomer.arrived_at or 0 for newcomer in ready), default=time.monotonic())
            is_growing = ready and (len(ready) == len(newcomers) or time.monotonic() - first_ready > _BATCH_S)
            if (is_growing or len(staying) < len(survivors)) and not self._has_asked_to_resize:
                self._has_asked_to_resize = True
                self._coordinator.request_resize()
            return
        late = [worker for worker in survivors if worker.arrived_at is None]
        servers = self._table.newcomers(Role.SERVER)
        awaited = [server for server in servers if server.joined_pid is None]
        awaited += [worker for worker in newcomers if worker.is_replacement and worker not in ready]
        needed = 0 if self.is_stopping else self._sizing.minimum
        if not late and self._is_a_bug(pause, survivors):
            return
        is_short = len(staying) + len(newcomers) < needed
        is_hopeless = is_short and not self._sizing.can_hope(has_vacancy=bool(pause.vacancies))
        if pause.lacks_server or is_hopeless:
            if not late or pause.duration_s > _SIMULTANEOUS_S:
                need = "" if pause.lacks_server else f", and the job needs {_count(needed)} (--min-workers)"
                self._fail(self._no_restart_left() + need)
        elif late or awaited:
            self._keep_waiting(pause, f"{_names([*late, *awaited])} to reach the recovery", quietly=True)
        elif len(staying) + len(ready) < needed:
            self._keep_waiting(pause, f"hosts for {_count(needed)}", quietly=not is_short)
        else:
            # Workers that are all to go stay for one more generation, to hand their state on.
            self._form(pause, survivors, staying or survivors, ready, servers)

    def _fill_slots(self, survivors: list[Process]) -> tuple[list[Process], list[Process]]:
        """Fills the free slots. Returns the survivors that stay, and the newcomers."""
        newcomers = self._table.newcomers(Role.WORKER)
        wanted, free = self._sizing.select([*survivors, *newcomers])
        if self.is_stopping:
            wanted = survivors
        for newcomer in set(newcomers).difference(wanted):
            self._discard(newcomer)
        vacancies = self._pause.vacancies if self._pause else []
        added: list[Process] = []
        while len(wanted) < self._sizing.maximum and not self.is_stopping:
            vacancy = vacancies[0] if vacancies else None
            host = self._sizing.find_host(free, vacancy.host if vacancy else None)
            is_crowding = host is None and vacancy is not None and len(wanted) < self._sizing.minimum
            if is_crowding:
                host = self._sizing.crowd([worker.slot.host for worker in wanted])
            if host is None:
                break
            slot = number(Role.WORKER, [*(worker.slot.host for worker in wanted), host])[-1]
            if vacancy is not None:
                vacancies.pop(0)
                slot = vacancy if vacancy.host == host else replace(slot, rank=vacancy.rank)
            newcomer = self.spares.take(slot) or self._table.add(slot, is_newcomer=True)
            newcomer.is_replacement, newcomer.is_crowding = vacancy is not None, is_crowding
            wanted = [*wanted, newcomer]
            added.append(newcomer)
        self._start(added, max(len(self.members), len(wanted)))
        return [w for w in wanted if not w.is_newcomer], [w for w in wanted if w.is_newcomer]

    def _form(
        self,
        pause: _Pause,
        survivors: list[Process],
        staying: list[Process],
        newcomers: list[Process],
        servers: list[Process],
    ) -> None:
        if self._is_out_of_recoveries():
            return
        retired = [worker for worker in survivors if worker not in staying]
        error = next((worker.error for worker in survivors if worker.error), None)
        slots = self._sizing.line_up(staying, newcomers)
        change = f"{_count(len(newcomers))} joined and {len(retired)} left"
        cause = _describe(pause.losses) or (f"a worker raised {error.summary}" if error else change)
        plan = GenerationPlan(
            workers=slots,
            new_servers=[server.id for server in servers],
            retired=[worker.id for worker in retired],
            cause=cause,
        )
        step = _latest_step(survivors)
        self._early_pause = pause if pause.losses and not step else None
        self.members = [self._table.processes[process_id] for process_id in slots]
        for worker in self.members:
            worker.slot, worker.is_in_loop = slots[worker.id], True
        for process in (*self.members, *servers):
            process.is_newcomer = process.is_replacement = False
            process.arrived_at = process.error = None
        for worker in retired:
            worker.is_dismissed = worker.is_forgiven = True
        self._end_pause(pause, self._coordinator.form(plan), cause, step)

    def _restart_everything(self) -> None:
        """No state is left in memory, so the script starts again, and finds its own checkpoint."""
        pause = self._begin_pause()
        if (not pause.is_whole and self._is_a_bug(pause, [])) or self._is_out_of_recoveries():
            return
        if self.is_stopping or pause.restarts_before >= self._spec.max_restarts:
            self._fail(f"every worker is lost, and {self._no_restart_left()}")
            return
        self.spares.clear()
        for process in self._table.all_running():
            self._discard(process)
        sizing = self._sizing
        sizing.start_over(len(self.members))
        _, free = sizing.select([])
        hosts = list(free.elements())[: sizing.maximum]
        roomy = len(hosts)
        while len(hosts) < sizing.minimum and (host := sizing.crowd(hosts)):
            hosts.append(host)
        others = [sizing.rehouse(slot, []) for slot in self._cluster.slots if slot.role is not Role.WORKER]
        if not hosts and not self._cluster.can_reopen:
            self._fail("every host that had workers is lost, and this engine cannot bring one back")
            return
        if len(hosts) < sizing.minimum:
            self._keep_waiting(pause, f"hosts for {_count(sizing.minimum)}", quietly=False)
            return
        self._restarts, self._early_pause = pause.restarts_before + 1, None
        loss = _describe(pause.losses) if pause.is_whole else "every worker is lost"
        self._note(f"{loss}; starting the job again ({self._budget()})")
        self.members = [self._table.add(slot) for slot in number(Role.WORKER, hosts)]
        for worker in self.members[roomy:]:
            worker.is_crowding = True
        for slot in filter(None, others):
            self._table.add(slot)
        generation = self._coordinator.start_afresh({**self._table.settings.counts, Role.WORKER: len(hosts)})
        self._table.start_all(self._agents, generation=generation, restarts=self._restarts)
        self._end_pause(pause, generation, _describe(pause.losses), _latest_step(pause.losses))

    def _is_a_bug(self, pause: _Pause, survivors: list[Process]) -> bool:
        generation, step = self._coordinator.generation, _latest_step(survivors)
        for process in pause.losses:
            if self._failures.is_repeat(process, generation, step):
                when = "while starting" if process.is_newcomer else f"at step {process.step}"
                for other in pause.losses:
                    other.is_forgiven = other is not process
                self._fail(f"the same failure happened twice {when}, so a restart cannot cure it")
                return True
        erring = min((w for w in survivors if w.error), key=lambda w: w.arrived_at or 0, default=None)
        if pause.losses or erring is None or erring.error is None:
            return False
        # The report of a server's death can trail the errors that it causes.
        if self._failures.is_repeated_error(erring.error, generation, step):
            if pause.duration_s > _SIMULTANEOUS_S:
                erring.crash, erring.ended_at = erring.error._replace(follow_on=False), pause.started
                self._fail(f"the same error happened twice at step {step}, with no worker or server lost")
            return True
        return False

    def _is_out_of_recoveries(self) -> bool:
        limit = self._spec.max_recoveries
        if limit is not None and self._coordinator.generation >= limit:
            self._fail(f"the job has reached its limit of {limit} recoveries and changes of size")
        return self.verdict is not None

    def _replace_feeder(self, feeder: Process) -> bool:
        if self._coordinator.ended.is_set() or self.verdict is not None:
            return False
        self._dismiss(feeder)
        # With no host left the whole job starts again, and that brings the feeder back.
        if not self._restart(feeder) and any(agent.is_ready for agent in self._agents):
            self._tell(feeder, "the job goes on without it")
            self._coordinator.abandon_feeder(feeder.slot.rank)
        return True

    def _lose_late_joiner(self, worker: Process) -> None:
        self._dismiss(worker)
        worker.is_forgiven = True
        if not self._spend_restart(worker):
            self._tell(worker, "the job goes on without it")
            self._sizing.write_off(worker)

    def _restart(self, process: Process) -> bool:
        """For a server or a feeder."""
        slot = self._sizing.rehouse(process.slot, self._table.all_running())
        if slot is None or not self._spend_restart(process):
            return False
        self._start([self._table.add(slot, is_newcomer=True)], len(self.members))
        return True

    def _spend_restart(self, process: Process) -> bool:
        if self.is_stopping or self._restarts >= self._spec.max_restarts:
            return False
        self._restarts += 1
        self._tell(process, f"replacing it ({self._budget()})")
        return True

    def _start(self, processes: list[Process], workers: int) -> None:
        if processes:
            self._table.start(
                processes, self._agents, generation=self._coordinator.generation, workers=workers
            )

    def _dismiss(self, process: Process) -> None:
        process.is_dismissed = True
        self._table.drop(process)
        if not process.is_newcomer:
            self._coordinator.report_exit(process.slot.role, process.slot.rank, process.account)
        self._coordinator.dismiss(process.id, process.account)

    def _discard(self, process: Process) -> None:
        """For a process that did nothing wrong."""
        process.is_forgiven, process.how = True, "is no longer needed"
        self._dismiss(process)

    def _begin_pause(self) -> _Pause:
        self._pause = self._pause or _Pause(self._restarts)
        return self._pause

    def _keep_waiting(self, pause: _Pause, what: str, *, quietly: bool) -> None:
        timeout_s = self._spec.elastic_timeout_s
        if pause.duration_s > timeout_s:
            self._fail(f"the job waited {timeout_s:g} s for {what} (--elastic-timeout)")
        elif not quietly and not pause.has_said_it_waits:
            pause.has_said_it_waits = True
            self._note(f"waiting up to {timeout_s:g} s for {what}")

    def _end_pause(self, pause: _Pause, generation: int, cause: str, step: int | None) -> None:
        for process in pause.losses:
            process.is_forgiven = True
        self._pause, self._has_asked_to_resize = None, False
        workers, duration_s = len(self.members), pause.duration_s
        self._note(f"generation {generation} has {_count(workers)}, after {duration_s:.1f} s")
        self._coordinator.recoveries.append(
            {
                "generation": generation,
                "time": time.time(),
                "cause": cause,
                "step": step,
                "workers": workers,
                "duration_s": round(duration_s, 3),
            }
        )

    def _fail(self, reason: str) -> None:
        self.verdict = self.verdict or reason
        self._coordinator.refuse_recovery(self.verdict)

    def _tell(self, process: Process, consequence: str) -> None:
        self._note(f"{process.slot.label} on {process.slot.host} {process.account}; {consequence}")

    def _budget(self) -> str:
        return f"restart {self._restarts} of {self._spec.max_restarts}"

    def _no_restart_left(self) -> str:
        return f"no restart is left (--max-restarts is {self._spec.max_restarts})"


def _count(workers: int) -> str:
    return f"{workers} worker{'' if workers == 1 else 's'}"


def _names(processes: list[Process]) -> str:
    ranks = {role: [p.slot.rank for p in processes if p.slot.role is role] for role in Role}
    return " and ".join(list_ranks(role, sorted(ranks[role])) for role in Role if ranks[role])


def _describe(losses: list[Process]) -> str:
    more = f"; {len(losses) - 4} more were lost" if len(losses) > 4 else ""
    return "; ".join(f"{process.slot.label} {process.account}" for process in losses[:4]) + more


def _latest_step(processes: list[Process]) -> int | None:
    return max((process.step for process in processes if process.step is not None), default=None)
