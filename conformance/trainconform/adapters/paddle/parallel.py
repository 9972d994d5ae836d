"""Paddle's DataParallel on gloo. Its rank 0 listens on every interface, so it needs a private network."""

import os
import sys

import paddle

from trainconform.adapters.paddle import speech
from trainconform.adapters.paddle.trainer import RankTrainer
from trainconform.adapters.paddle_like.parallel import BaseParallel, Replica
from trainconform.backend import ReplicaPlan, Unsupported, World


class Parallel(BaseParallel):
    api = paddle

    def launch_command(self, world: World, script: str) -> list[str]:
        return [
            *(sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"),
            *(f"--nproc_per_node={world.size}", f"--log_dir={world.folder}", script),
        ]

    def set_timeout(self, seconds: int) -> None:
        raise Unsupported(
            "the adapter runs on the CPU alone, where Paddle's PADDLE_PG_TIMEOUT does not reach gloo",
            lacking_in="adapter",
        )

    def join(self, world: World, rank: int | None) -> int:
        if rank is not None:
            # What the launcher would set.
            *endpoints, store = (f"127.0.0.1:{port}" for port in world.ports)
            os.environ.update(
                PADDLE_MASTER=store,
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_TRAINERS_NUM=str(world.size),
                PADDLE_CURRENT_ENDPOINT=endpoints[rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            )
        os.environ.update(PADDLE_DISTRI_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
        paddle.distributed.init_parallel_env()
        return int(paddle.distributed.get_rank())

    def build(self, plan: ReplicaPlan) -> Replica:
        if plan.sharded:
            raise Unsupported(
                "group_sharded_parallel needs a GPU, and the adapter runs on the CPU alone",
                lacking_in="adapter",
            )
        inner = self.branching(plan.net)
        model = inner if plan.alone else paddle.DataParallel(inner, find_unused_parameters=plan.unused)
        return Replica(inner.net, model, self.optimizer(inner.net, plan))

    def trainer(self) -> RankTrainer:
        return RankTrainer(speech.load())
