"""Running sums of times, in memory that does not grow."""

from collections import deque

from onward.telemetry.rates import Window, percentile

_LONGEST_WINDOW = 10_000


class Times:
    """Of nanoseconds."""

    def __init__(self) -> None:
        self.count = self.total = self.least = self.most = 0

    def add(self, time: int) -> None:
        if time < self.least or not self.count:
            self.least = time
        if time > self.most:
            self.most = time
        self.count += 1
        self.total += time

    def per_iteration(self) -> dict[str, float]:
        if not self.count:
            return {}
        times = {"avg": self.total / self.count, "min": self.least, "max": self.most, "total": self.total}
        return {f"{name}_iteration_time_sec": time / 1e9 for name, time in times.items()}


class OpenWindow:
    """The iterations since it was last taken."""

    def __init__(self) -> None:
        self._times: deque[int] = deque(maxlen=_LONGEST_WINDOW)
        self.iterations = self._samples = self._elapsed = 0

    def add(self, time: int, elapsed: int, samples: int) -> None:
        self._times.append(time)
        self.iterations += 1
        self._samples += samples
        self._elapsed += elapsed

    def take(self) -> Window | None:
        if not self.iterations:
            return None
        times = sorted(self._times)
        window = Window(self.iterations, self._samples, self._elapsed, percentile(times, 0.5), percentile(times, 0.99))
        self._times.clear()
        self.iterations = self._samples = self._elapsed = 0
        return window
