"""Files in memory, as the runs of an audit would leave them."""

import hashlib
import io
from dataclasses import dataclass

from trainconform.audit.values import Comparer, Produced

NOW = 1_790_000_000.25


@dataclass
class Blob:
    data: bytes

    @property
    def digest(self):
        return hashlib.sha256(self.data).hexdigest()

    def read(self):
        return self.data


@dataclass
class Run:
    """Run `number` takes 5 seconds, and begins 10 seconds after the one before."""

    number: int

    @property
    def began(self):
        return NOW + 10 * self.number

    @property
    def pid(self):
        return 4000 + self.number

    @property
    def folder(self):
        return f"/tmp/scratch/{self.number:02}"

    def leaving(self, files):
        files = files if isinstance(files, dict) else {"f": files}
        blobs = {name: Blob(data) for name, data in files.items()}
        return Produced(blobs, self.began, self.began + 5, {self.pid}, self.folder)


def compared(first, second, rtol=0.0, **options):
    return Comparer(rtol, **options).compare(Run(0).leaving(first), Run(1).leaving(second), resumed=True)


def differences(first, second, rtol=0.0, **options):
    return [str(each) for each in compared(first, second, rtol, **options).differences]


def written_by(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()
