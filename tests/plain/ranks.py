"""Ranks that talk through rank 0 over Unix sockets, and their launcher: `python ranks.py SIZE SCRIPT`."""

import os
import subprocess
import sys
import time
from multiprocessing.connection import Client, Listener


class Peers:
    def __init__(self, folder, rank, size):
        self.rank, self.size, self.timeout = rank, size, None
        # Relative, since a socket's path must be short.
        address = os.path.relpath(folder / "peers")
        if rank == 0:
            with Listener(address, backlog=size) as listener:
                links = [listener.accept() for _ in range(size - 1)]
            self.links = sorted(links, key=lambda link: link.recv())
        else:
            self.links = [connect(address)]
            self.links[0].send(rank)

    def exchange(self, value=None):
        """Every rank's value, by rank."""
        if self.rank:
            self.links[0].send(value)
            return self.receive(self.links[0])
        values = [value, *map(self.receive, self.links)]
        for link in self.links:
            link.send(values)
        return values

    def receive(self, link):
        if not link.poll(self.timeout):
            raise TimeoutError("a rank does not answer")
        return link.recv()


class Alone:
    rank, size = 0, 1

    def exchange(self, value=None):
        return [value]


def connect(address):
    while True:
        try:
            return Client(address)
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.005)


def launch(size, script, kills=True, passes_on=bool):
    """Returns the first failure that `passes_on` accepts, or 0."""
    command = [sys.executable, script]
    ranks = [subprocess.Popen(command, env=os.environ | {"PLAIN_RANK": str(rank)}) for rank in range(size)]
    for _ in ranks:
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            for rank in ranks if kills else []:
                rank.kill()
            return int(passes_on(status))
    return 0


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]), sys.argv[2]))
