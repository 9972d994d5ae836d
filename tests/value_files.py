"""Files in memory, as the runs of an audit would leave them."""

import io
from dataclasses import dataclass

from trainconform.audit.values.comparer import Comparer
from trainconform.audit.values.comparison import RunFiles
from trainconform.faults.content import Content

NOW = 1_790_000_000.25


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
        blobs = {name: Content().written(0, data) for name, data in files.items()}
        return RunFiles(blobs, self.began, self.began + 5, {self.pid}, self.folder)


def compared(first, second, rtol=0.0, **options):
    return Comparer(rtol, **options).compare(Run(0).leaving(first), Run(1).leaving(second), resumed=True)


def differences(first, second, rtol=0.0, **options):
    return [str(each) for each in compared(first, second, rtol, **options).differences]


def written_by(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()
