"""Counters and histograms, in Prometheus's text format.

prometheus_client would add `_total` to the counters' names, and TGI's dashboards ask for them without it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

DURATIONS = tuple(0.0001 * 1.5**power for power in range(1, 36))
BATCH_SIZES = tuple(range(1, 1025))
TENANT_PREFIX = "tokenmill_tenant_"  # of the series that name tenants
ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})

# A sum's key has three lines: its metric's name, its labels, and its part. A part is a bucket's index or one of these.
COUNTER_PART = ""
SUM_PART = "sum"

Buckets = Mapping[str, Sequence[float]]
Parts = dict[str, float]  # the sums of one series


class Metrics:
    """Keeps every metric as plain sums under text keys, so that one process's can be added to another's."""

    def __init__(self, buckets: Buckets | None = None) -> None:
        """`buckets` has histograms' upper bounds by name. A histogram that it lacks has those for durations."""
        self.sums: dict[str, float] = defaultdict(float)
        self._buckets = {"tgi_batch_next_size": BATCH_SIZES, **(buckets or {})}

    def count(self, name: str, amount: float = 1, **labels: str) -> None:
        """Add to a counter."""
        self.sums[_series(name, **labels) + COUNTER_PART] += amount

    def observe(self, name: str, value: float, **labels: str) -> None:
        """Add a value to a histogram."""
        series = _series(name, **labels)
        bucket = bisect_left(self._bounds(name), value)
        self.sums[f"{series}{bucket}"] += 1
        self.sums[series + SUM_PART] += value

    def add(self, sums: Mapping[str, float], model: str) -> None:
        """Add the sums of a model's workers. TGI's series keep the labels that its dashboards know."""
        for key, amount in sums.items():
            name, labels, part = key.split("\n")
            if not name.startswith("tgi_"):
                labels = ",".join(filter(None, [label_text({"model": model}), labels]))
            self.sums[f"{name}\n{labels}\n{part}"] += amount

    def take(self) -> dict[str, float]:
        """Return the sums, and start again from zero."""
        sums = self.sums
        self.sums = defaultdict(float)
        return sums

    def lines(self, *, with_tenants: bool = True) -> Iterator[str]:
        """Yield the metrics in Prometheus's text format."""
        for name, series in self._by_metric().items():
            if name.startswith(TENANT_PREFIX) and not with_tenants:
                continue
            is_counter = any(COUNTER_PART in parts for parts in series.values())
            if is_counter:
                yield from _counter_lines(name, series)
            else:
                yield from _histogram_lines(name, series, self._bounds(name))

    def _bounds(self, name: str) -> Sequence[float]:
        return self._buckets.get(name, DURATIONS)

    def _by_metric(self) -> dict[str, dict[str, Parts]]:
        """Group the sums by their metric's name, and then by their labels."""
        metrics: dict[str, dict[str, Parts]] = {}
        for key, amount in sorted(self.sums.items()):
            name, labels, part = key.split("\n")
            series = metrics.setdefault(name, {})
            parts = series.setdefault(labels, {})
            parts[part] = amount
        return metrics


def _counter_lines(name: str, series: Mapping[str, Parts]) -> Iterator[str]:
    yield f"# TYPE {name} counter"
    for labels, parts in series.items():
        yield sample_line(name, labels, parts[COUNTER_PART])


def _histogram_lines(name: str, series: Mapping[str, Parts], bounds: Sequence[float]) -> Iterator[str]:
    yield f"# TYPE {name} histogram"
    for labels, parts in series.items():
        other_labels = f"{labels}," if labels else ""
        count = 0.0  # Prometheus's buckets are cumulative
        for bucket, bound in enumerate([*bounds, "+Inf"]):
            count += parts.get(str(bucket), 0)
            yield sample_line(f"{name}_bucket", f'{other_labels}le="{bound}"', count)
        yield sample_line(f"{name}_sum", labels, parts[SUM_PART])
        yield sample_line(f"{name}_count", labels, count)


@lru_cache(1024)
def _series(name: str, **labels: str) -> str:
    """Return what the keys of a series start with."""
    return f"{name}\n{label_text(labels)}\n"


def label_text(labels: Mapping[str, str]) -> str:
    return ",".join(f'{name}="{value.translate(ESCAPES)}"' for name, value in labels.items())


def sample_line(name: str, labels: str, value: float) -> str:
    return f"{name}{{{labels}}} {value}" if labels else f"{name} {value}"
