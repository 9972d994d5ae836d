"""What the stand-in raises for code that would go wrong on a GPU."""

from standin import real

CUDARuntimeError = real.cupy.cuda.runtime.CUDARuntimeError
OutOfMemoryError = real.cupy.cuda.memory.OutOfMemoryError

# Values of cudaError_t.
INITIALIZATION_ERROR = 3
INVALID_DEVICE = 101
INVALID_HANDLE = 400
NOT_READY = 600


class Mistake(AssertionError):
    """Something that a GPU would get wrong, perhaps silently and perhaps only now and then."""


class CudaMistake(CUDARuntimeError, Mistake):
    """A mistake that CUDA itself reports."""

    def __init__(self, status, cause):
        super().__init__(status)
        self.cause = cause
        self.args = (f"{self}: {cause}",)

    def __reduce__(self):
        return type(self), (self.status, self.cause)
