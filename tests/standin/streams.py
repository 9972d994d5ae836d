"""Streams, events and the device. Each stand-in has its own subclasses, which carry its `_gpu`."""

import operator
import time

from standin.errors import INVALID_DEVICE, INVALID_HANDLE, NOT_READY, CudaMistake, CUDARuntimeError
from standin.ordering import Timeline


def _is_complete(clock):
    return all(tick <= timeline.complete for timeline, tick in clock.items())


class _Polled:
    __slots__ = ("_polled",)

    def _poll(self, clock):
        """Say no the first time, unless the host has already waited, and yes from then on."""
        if self._polled == clock:
            self._gpu.learn(clock)
        self._polled = clock
        return _is_complete(clock)


class Event(_Polled):
    __slots__ = ("__weakref__", "_clock", "_is_timed", "_recorded_at")

    def __init__(self, block=False, disable_timing=False):
        self._gpu.enter()
        self._is_timed = not disable_timing
        self._clock = {}  # as in CUDA, waiting for an event that was never recorded waits for nothing
        self._polled = self._recorded_at = None

    def record(self, stream=None):
        with self._gpu.enter():
            timeline = timeline_of(self._gpu, stream)
            timeline.tick += 1
            self._clock = timeline.clock()
            self._recorded_at = time.perf_counter()

    def synchronize(self):
        with self._gpu.enter():
            self._gpu.wait(self._clock)

    @property
    def done(self):
        with self._gpu.enter():
            return self._poll(self._clock)


class Stream(_Polled):
    __slots__ = ("__weakref__", "_timeline")

    def __init__(self, null=False, non_blocking=False):
        self._polled = None
        if null:
            self._timeline = self._gpu.null
            return
        if not non_blocking:
            raise NotImplementedError("the stand-in has only the null stream and non_blocking=True streams")
        with self._gpu.enter():
            self._timeline = Timeline(f"side stream {len(self._gpu.timelines)}")
            self._gpu.timelines.add(self._timeline)

    @property
    def ptr(self):
        return 0 if self._timeline is self._gpu.null else id(self._timeline)

    def __eq__(self, other):
        return isinstance(other, Stream) and self._timeline is other._timeline

    def __hash__(self):
        return hash(self._timeline)

    def __enter__(self):
        self._gpu.enter()
        self._gpu.current.streams.append(self)
        self._gpu.current.timeline = self._timeline
        return self

    def __exit__(self, *exception):
        current = self._gpu.current
        current.streams.pop()
        current.timeline = current.streams[-1]._timeline if current.streams else self._gpu.null

    def record(self, event=None):
        if event is None:
            event = self._gpu.cupy.cuda.Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        with self._gpu.enter():
            self._timeline.wait_for(event._clock)

    def synchronize(self):
        with self._gpu.enter():
            self._gpu.wait(self._timeline.clock())

    @property
    def done(self):
        with self._gpu.enter():
            return self._poll(self._timeline.clock())


class Device:
    __slots__ = ("id",)
    pci_bus_id = "0000:00:00.0"

    def __init__(self, device=None):
        self.id = get_device(self._gpu) if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def use(self):
        set_device(self._gpu, self.id)
        return self

    __enter__ = use

    def __exit__(self, *exception):
        pass

    def synchronize(self):
        self.use()
        device_synchronize(self._gpu)


def timeline_of(gpu, stream):
    return gpu.current.timeline if stream is None else stream._timeline


def get_current_stream(gpu):
    gpu.enter()
    return gpu.current.streams[-1] if gpu.current.streams else gpu.cupy.cuda.Stream.null


def get_elapsed_time(gpu, start_event, end_event):
    """Return the milliseconds that passed on the host between the two records."""
    with gpu.enter():
        for event in (start_event, end_event):
            if not event._is_timed or event._recorded_at is None:
                gpu.fail(CudaMistake(INVALID_HANDLE, "the event has timing disabled, or was never recorded"))
            if not _is_complete(event._clock):
                gpu.fail(CudaMistake(NOT_READY, "the host has not waited for the event"))
        return (end_event._recorded_at - start_event._recorded_at) * 1000


def get_device_count(gpu):
    gpu.enter()
    return 1


def get_device(gpu):
    gpu.enter()
    return 0


def set_device(gpu, device):
    gpu.enter()
    if operator.index(device) != 0:
        raise CUDARuntimeError(INVALID_DEVICE)


def device_synchronize(gpu):
    with gpu.enter():
        gpu.wait(gpu.all_work())
