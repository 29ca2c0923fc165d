"""Simulated CUDA streams and events, which check that accesses to each buffer are ordered."""

from typing import NamedTuple

import numpy as np

from tests.cuda.simulator import arrays


class PendingCopy(NamedTuple):
    step: int
    source: np.ndarray
    contents: bytes


class Event(NamedTuple):
    clock: dict  # vector clock: the last step of each stream that precedes this event

    def synchronize(self):
        """The host may overwrite the source of a copy only after it has waited for the copy."""
        arrays.simulator.counters.synchronizations += 1
        for stream, step in self.clock.items():
            for copy in stream.pending_copies:
                if copy.step <= step:
                    assert copy.source.tobytes() == copy.contents, "overwritten during a copy"
            stream.pending_copies = [copy for copy in stream.pending_copies if copy.step > step]


class Stream:
    def __init__(self, non_blocking=False):
        self.clock, self.pending_copies = {self: 0}, []
        arrays.simulator.streams.append(self)

    def access(self, allocation):
        last_accesses = arrays.simulator.last_accesses
        stream, step = last_accesses.get(allocation, (self, 0))
        assert self.clock.get(stream, 0) >= step, "unordered accesses from two streams"
        self.clock[self] += 1
        last_accesses[allocation] = self, self.clock[self]

    def copy(self, source, target):
        pinned_buffers = arrays.simulator.pinned_buffers
        assert any(np.shares_memory(source, buffer) for buffer in pinned_buffers), "not pinned"
        self.access(target.data.allocation)
        self.pending_copies.append(PendingCopy(self.clock[self], source, source.tobytes()))
        target.values[...] = source

    def record(self):
        return Event(dict(self.clock))

    def wait_event(self, event):
        for stream, step in event.clock.items():
            self.clock[stream] = max(step, self.clock.get(stream, 0))

    def synchronize(self):
        self.record().synchronize()
