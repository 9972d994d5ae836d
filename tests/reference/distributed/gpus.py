"""A GPU for each rank of together.py: real ones, or stand-ins with a stand-in for NCCL that MPI carries."""

import ctypes
import sys
import types

import trainref
from trainref.device import cuda
from trainref.distributed import get_rank
from trainref.distributed.environment import current_group


def memory(address, count):
    return memoryview((ctypes.c_char * count).from_address(address)).cast("B")


def nccl_on_mpi():
    """It takes the arguments of CuPy's wrapper in that order, and moves bytes only."""
    from mpi4py import MPI

    comm, requests = MPI.COMM_WORLD.Dup(), []
    library = types.ModuleType("cupy.cuda.nccl")
    library.available, library.NCCL_UINT8, library.get_unique_id = True, object(), lambda: b"one id"
    library.groupStart, library.groupEnd = requests.clear, lambda: MPI.Request.Waitall(requests)

    def check(datatype, stream):
        assert (datatype, stream) == (library.NCCL_UINT8, cuda.gpu().xp.cuda.get_current_stream().ptr)

    class NcclCommunicator:
        def __init__(self, ndev, identity, rank):
            assert (ndev, identity, rank) == (comm.size, b"one id", comm.rank)

        def send(self, sendbuf, count, datatype, peer, stream):
            check(datatype, stream)
            requests.append(comm.Isend(memory(sendbuf, count), peer))

        def recv(self, recvbuf, count, datatype, peer, stream):
            check(datatype, stream)
            requests.append(comm.Irecv(memory(recvbuf, count), peer))

        def allGather(self, sendbuf, recvbuf, count, datatype, stream):  # noqa: N802
            check(datatype, stream)
            comm.Allgather(memory(sendbuf, count), memory(recvbuf, count * comm.size))

        def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
            check(datatype, stream)
            assert sendbuff == recvbuff
            comm.Bcast(memory(recvbuff, count), root)

    library.NcclCommunicator = NcclCommunicator
    return library


def start(kind):
    """Make the GPU the current device, and return the checks for the end."""
    if kind == "cuda":
        trainref.set_device("gpu")
        return trainref.device.synchronize
    import standin

    cupy = standin.install()
    sys.modules["cupy.cuda.nccl"] = nccl_on_mpi()
    cupy.cuda.Device.pci_bus_id = f"0000:0{get_rank() if kind == 'a-stand-in-each' else 0}:00.0"
    trainref.set_device("gpu")

    def finish():
        assert not standin.gpu_of(cupy).mistakes
        assert (current_group()._nccl is not None) == (kind == "a-stand-in-each")

    return finish
