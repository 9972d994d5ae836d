"""trainref's DataParallel and stage-2 sharding, on MPI."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import trainref
from trainconform.adapters.common import RANK_TRAINER_SUPPORTS
from trainconform.adapters.paddle_like.parallel import BaseParallel, Replica, spread_over_ranks
from trainconform.adapters.paddle_like.trainer import TrainingJob
from trainconform.adapters.reference.device import read_on_device
from trainconform.adapters.reference.trainer import Trainer
from trainconform.backend import Arrays, Batch, NotRun, Plan, Probe, ReplicaPlan, World
from trainconform.harness import network

_NO_TCP = ("UCX_TLS=self,sm", "FI_PROVIDER=shm")
# For Open MPI 4 (OMPI) and 5 (PRTE); another MPI ignores them. By default it refuses root, for fear of
# cleaning up a wrong temporary folder, and more ranks than cores. It also pins all jobs to the same cores.
_OPEN_MPI = (
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    "OMPI_MCA_orte_tmpdir_base={folder}",
    "PRTE_MCA_prte_tmpdir_base={folder}",
    "OMPI_MCA_rmaps_base_oversubscribe=1",
    "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy=none",
    "PRTE_MCA_hwloc_default_binding_policy=none",
)
_NEEDS_MPI = "several ranks need mpi4py and mpiexec; install them with: pip install mpi4py mpich"


class RankTrainer(Trainer):
    supports = (*RANK_TRAINER_SUPPORTS, "background", "precision", "loss_scale")

    def job(self, plan: Plan, probe: Probe) -> TrainingJob:
        return spread_over_ranks(trainref, super().job(plan, probe), plan)


class Parallel(BaseParallel):
    api = trainref
    needs_launcher = forks_under_launcher = True
    _timeout: int | None = None

    def __init__(self) -> None:
        folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        mpiexec = shutil.which("mpiexec", path=folders)
        if mpiexec is None or find_spec("mpi4py") is None:
            raise NotRun(_NEEDS_MPI)
        self._launcher = [mpiexec]
        # MPICH's mpiexec listens on every interface, whatever its options. Its other launcher uses no port.
        forker = Path(f"{mpiexec}.gforker")
        if forker.exists() and not network.is_private():
            self._launcher, self.loopback_only = [*_NO_TCP, str(forker)], True

    def launch_command(self, world: World, script: str) -> list[str]:
        settings = [each.format(folder=world.folder) for each in _OPEN_MPI]
        return ["env", *settings, *self._launcher, "-n", str(world.size), sys.executable, script]

    def set_timeout(self, seconds: int) -> None:
        self._timeout = seconds

    def join(self, world: World, rank: int | None) -> int:
        trainref.distributed.init_parallel_env(timeout=self._timeout)
        return trainref.distributed.get_rank()

    def build(self, plan: ReplicaPlan) -> Replica:
        inner = self.branching(plan.net)
        optimizer = self.optimizer(inner.net, plan)
        if plan.sharded:
            model, sharded, _ = trainref.distributed.group_sharded_parallel(inner, optimizer, level="os_g")
            return Replica(inner.net, model, sharded)
        return Replica(inner.net, inner if plan.alone else trainref.DataParallel(inner), optimizer)

    def read(self, replica: Replica) -> Arrays:
        return read_on_device(replica.net)

    def save(self, replica: Replica, folder: Path) -> None:
        states = {"model.pdparams": replica.model.state_dict(), "model.pdopt": replica.optimizer.state_dict()}
        if trainref.distributed.get_rank() == 0:
            for name, state in states.items():
                trainref.save(state, folder / name)

    def load(self, replica: Replica, folder: Path) -> None:
        replica.model.set_state_dict(trainref.load(folder / "model.pdparams"))
        replica.optimizer.set_state_dict(trainref.load(folder / "model.pdopt"))

    def minimize(self, replica: Replica, batch: Batch) -> None:
        replica.optimizer.minimize(self.loss(replica, batch))

    def trainer(self) -> RankTrainer:
        return RankTrainer()
