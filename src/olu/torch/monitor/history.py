"""Keep what a run of any length did, in bounded memory."""

from collections.abc import Sequence

import numpy as np

TERMS = (
    "unscale",  # 1 / loss scale, or 0 for a parameter that was not stepped
    "gradient_squares", "nonzero", "update_squares", "weight_squares", "uphill", "clipped",
    "ledger", "m_beta", "lr",
)  # fmt: skip
"""What is measured of a parameter in a step: sums over its coordinates, or for `MAXIMA` those."""
MAXIMA = ("unscale", "m_beta", "lr")

_KEPT = ("measured", *TERMS[1:], "peak_squares")
_CELLS = 2**18  # rows times parameters


class Timeline:
    """Entries in rows of equal width. When the rows run out, neighbours merge in pairs.

    An entry is a vector. In a row, its first `sums` values add up, the next `peaks` keep their
    largest, and the final `lasts` their latest.

    >>> timeline = Timeline(sums=1, peaks=1, lasts=1, rows=2)
    >>> timeline.extend(np.array([[1, 7, 9], [2, 5, 8], [4, 6, 3]]))
    >>> timeline.rows.tolist()
    [[3.0, 7.0, 8.0], [4.0, 6.0, 3.0]]
    """

    def __init__(self, sums: int, peaks: int, lasts: int, rows: int) -> None:
        self._rows, self._cuts = np.zeros((rows, sums + peaks + lasts)), (sums, sums + peaks)
        self.count, self.width = 0, 1

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: -(-self.count // self.width)]

    def extend(self, entries: np.ndarray) -> None:
        while self.count + len(entries) > len(self._rows) * self.width:
            full, self._rows = self._rows, np.zeros_like(self._rows)
            self._add(0, full.reshape(len(full) // 2, 2, -1))
            self.width *= 2
        while len(entries):  # the rest of a row, then whole rows, then the start of one
            row, filled = divmod(self.count, self.width)
            each = min(self.width - filled, len(entries))
            count = 1 if filled else len(entries) // each
            self._add(row, entries[: count * each].reshape(count, each, -1))
            entries, self.count = entries[count * each :], self.count + count * each

    def _add(self, first: int, runs: np.ndarray) -> None:
        """`runs` has the same number of entries for each row from `first` on."""
        rows, (sums, lasts) = self._rows[first : first + len(runs)], self._cuts
        rows[:, :sums] += runs[..., :sums].sum(1)
        rows[:, sums:lasts] = np.maximum(rows[:, sums:lasts], runs[..., sums:lasts].max(1))
        rows[:, lasts:] = runs[:, -1, lasts:]


class History:
    """The measures, the probes' results and the sampled gradients, on the host."""

    def __init__(self, sizes: Sequence[int], owners: np.ndarray, rounds: int) -> None:
        self.sizes, self.owners = np.array(sizes, np.int64), owners
        count = len(sizes)
        rows = 2 * int(np.clip(_CELLS // count // 2, 16, 256))
        self._measures = Timeline((len(_KEPT) - len(MAXIMA)) * count, len(MAXIMA) * count, 1, rows)
        self._probes = Timeline(count + 1, 0, 2, rows)
        self._sample = np.zeros((rounds, len(owners)), np.float32)
        self._sample_steps, self._sampled = np.zeros(rounds, np.int64), 0
        self._latest: np.ndarray | None = None
        self.has_ratio = np.zeros(count, bool)  # whether the learner is of the FTRL family

    @np.errstate(all="ignore")  # a run that diverges is worth recording too
    def add_steps(self, steps: Sequence[int], terms: np.ndarray) -> None:
        """`terms` has the shape (steps, `TERMS`, parameters)."""
        peaks = terms[:, TERMS.index("gradient_squares")]
        entries = np.column_stack([terms.reshape(len(terms), -1), peaks, steps])
        entries[:, : len(self.sizes)] = terms[:, 0] > 0
        self._measures.extend(entries)
        self._latest = entries[-1:].copy()

    def add_sample(self, steps: np.ndarray, gradients: np.ndarray) -> None:
        """A row a step. Those with an inf or NaN are left out, as no learner could go on."""
        kept = np.flatnonzero(np.isfinite(gradients).all(1))[-len(self._sample) :]
        if len(kept) < len(steps):
            steps, gradients = steps[kept], gradients[kept]
        places = (self._sampled + np.arange(len(kept))) % len(self._sample)
        self._sample[places], self._sample_steps[places] = gradients, steps
        self._sampled += len(kept)

    @np.errstate(all="ignore")
    def add_probe(self, step: int, shares: np.ndarray, change: float, loss: float) -> None:
        self._probes.extend(np.concatenate([shares, [change, loss, step]])[None])

    def measures(self) -> dict[str, np.ndarray]:
        return self._derived(self._measures.rows)

    def latest(self) -> dict[str, np.ndarray]:
        """`measures` for the last measured step alone."""
        return self._derived(self._measures.rows[:0] if self._latest is None else self._latest)

    def ledger(self, source: str) -> dict[str, np.ndarray]:
        rows = self._measures.rows if source == "uniform" else self._probes.rows
        rows = rows[:0] if source == "none" else rows
        if source == "uniform":
            shares = self._by_name(rows)["ledger"]
            change = loss = np.full(len(rows), np.nan)
        else:
            shares, change, loss = rows[:, :-3], rows[:, -3], rows[:, -2]
        return {
            "ledger_source": np.array(source),
            "ledger_steps": rows[:, -1].astype(np.int64),
            "ledger": shares.copy(),
            "true_change": change.copy(),
            "loss": loss.copy(),
        }

    def sample(self) -> dict[str, np.ndarray]:
        kept = np.arange(max(self._sampled - len(self._sample), 0), self._sampled)
        kept %= len(self._sample)
        return {
            "sample": self._sample[kept],
            "sample_steps": self._sample_steps[kept],
            "sample_owner": self.owners,
        }

    def _by_name(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(_KEPT, np.split(rows[:, :-1], len(_KEPT), axis=1), strict=True))

    @np.errstate(all="ignore")
    def _derived(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        kept = self._by_name(rows)
        measured = kept["measured"]
        coordinates = measured * self.sizes
        taken = np.where(measured > 0, 1.0, np.nan)
        of_ftrl = np.where(self.has_ratio, taken, np.nan)
        return {
            "steps": rows[:, -1].astype(np.int64),
            "measured": measured.astype(np.int64),
            "lr": kept["lr"] * taken,
            "gradient_norm": np.sqrt(kept["gradient_squares"] / measured),
            "gradient_peak": np.sqrt(kept["peak_squares"]) * taken,
            "update_norm": np.sqrt(kept["update_squares"] / measured),
            "update_ratio": np.sqrt(kept["update_squares"] / kept["weight_squares"]),
            "zero_share": 1 - kept["nonzero"] / coordinates,
            "uphill_share": kept["uphill"] / coordinates,
            "m_beta": kept["m_beta"] * of_ftrl,
            "clipped_share": kept["clipped"] / coordinates * of_ftrl,
        }
