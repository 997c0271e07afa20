"""The monitor's log: named NumPy arrays, in an `.npz` archive with a version."""

import dataclasses
import io
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np

from olu.analysis.reading.arrays import Stored, open_archive
from olu.files import write_atomically

VERSION = 2
MAX_BYTES = 2**30

MEASURES = (
    "gradient_norm", "gradient_peak", "update_norm", "update_ratio", "zero_share", "uphill_share",
    "m_beta", "clipped_share", "lr",
)  # fmt: skip
"""The arrays with a row for each stretch of steps, and a column for each parameter."""

QUANTILES = np.linspace(1, 0, 33)
"""Those of a matrix's singular values that a spectrum holds, from the largest down."""

LOOKS = 3
"""Inspections in a row that must find a unit without a gradient. One batch leaves many idle."""

NO_LEDGER = (
    "there is no ledger, because gradients at the ends of steps do not add up to the change in "
    "loss. Call monitor.probe(closure) now and then, or give an olu optimizer query='uniform'"
)

_MARK = "olu_monitor_version"


# An array's annotation has the kind of its dtype, then its axes.
_Measure = Annotated[np.ndarray, "f", "rows", "parameters"]
_Spectrum = Annotated[np.ndarray, "f", "inspections", "matrices", "quantiles"]


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """What a monitor saw. NaN marks a measure that was not taken, as well as one that was NaN."""

    names: Annotated[np.ndarray, "U", "parameters"]
    sizes: Annotated[np.ndarray, "i", "parameters"]
    trainable: Annotated[np.ndarray, "b", "parameters"]  # it requires a gradient
    optimized: Annotated[np.ndarray, "b", "parameters"]  # it is in the optimizer
    optimizer: Annotated[np.ndarray, "U"]
    maximize: Annotated[np.ndarray, "b"]

    steps: Annotated[np.ndarray, "i", "rows"]  # the last step of each stretch
    measured: Annotated[np.ndarray, "i", "rows", "parameters"]  # steps that the measures cover
    gradient_norm: _Measure
    gradient_peak: _Measure
    update_norm: _Measure
    update_ratio: _Measure
    zero_share: _Measure
    uphill_share: _Measure
    m_beta: _Measure
    clipped_share: _Measure
    lr: _Measure

    ledger_source: Annotated[np.ndarray, "U"]  # "probes", "uniform" or "none"
    ledger_steps: Annotated[np.ndarray, "i", "entries"]
    ledger: Annotated[np.ndarray, "f", "entries", "parameters"]
    true_change: Annotated[np.ndarray, "f", "entries"]  # of the probes' losses
    loss: Annotated[np.ndarray, "f", "entries"]  # at each entry's last probe

    sample: Annotated[np.ndarray, "f", "rounds", "coordinates"]  # gradients of the latest steps
    sample_steps: Annotated[np.ndarray, "i", "rounds"]
    sample_owner: Annotated[np.ndarray, "i", "coordinates"]

    inspection_steps: Annotated[np.ndarray, "i", "inspections"]
    units: Annotated[np.ndarray, "i", "parameters"]  # a layer's outputs, or 0 if not counted
    dead_units: Annotated[np.ndarray, "i", "inspections", "parameters"]
    spectrum_owner: Annotated[np.ndarray, "i", "matrices"]
    gradient_spectrum: _Spectrum
    update_spectrum: _Spectrum

    def loss_change(self) -> dict[str, float]:
        """Each parameter's share of the change in loss."""
        if self.ledger_source == "none":
            raise RuntimeError(NO_LEDGER)
        return dict(zip(self.names.tolist(), self.ledger.sum(0).tolist(), strict=True))

    @property
    def remainder(self) -> float:
        """The probes' true change in loss, less what the ledger accounts for. Else NaN."""
        if self.ledger_source != "probes":
            return math.nan
        return float(self.true_change.sum() - self.ledger.sum())

    def gradients(self, name: str) -> np.ndarray:
        """A parameter's sampled gradients, a row a step, as `olu.analyze` and `olu.play` take."""
        if name not in self.names:
            raise KeyError(f"the log has no parameter named {name!r}")
        return self.sample[:, self.names[self.sample_owner] == name]

    def frame(self) -> Any:
        """The measures as a pandas table, with a row for each `step` and `parameter`."""
        import pandas

        index = pandas.MultiIndex.from_product(
            [self.steps, self.names], names=["step", "parameter"]
        )
        return pandas.DataFrame({name: getattr(self, name).ravel() for name in MEASURES}, index)

    def save(self, path: str | os.PathLike) -> None:
        """Write the archive whole, or not at all."""
        archive = io.BytesIO()
        arrays: dict[str, Any] = {_MARK: VERSION, **vars(self)}
        np.savez(archive, **arrays)
        write_atomically(path, archive.getvalue())


def is_log(path: str | os.PathLike) -> bool:
    """Whether a file is a log, or the start of one: a zip file opens with its first name."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as stream:
        if _MARK.encode() in stream.read(64):
            return True
    try:
        with open_archive(path) as archive:
            return _MARK in archive
    except ValueError:
        return False


def read_log(path: str | os.PathLike) -> Log:
    """Read a log, or raise a ValueError that says what is wrong with it."""
    if not is_log(path):
        Path(path).stat()  # a missing file has an error of its own
        raise ValueError(f"{path}: not a log from olu.torch.Monitor")
    try:
        with open_archive(path) as archive:
            size = sum(stored.size for stored in archive.values())
            version = _member(archive, _MARK).tolist() if size <= MAX_BYTES else None
            if version in (1, VERSION):
                arrays = _since_version_1(archive) if version == 1 else {}
                stored = (f.name for f in dataclasses.fields(Log) if f.name not in arrays)
                return _checked(arrays | {name: _member(archive, name) for name in stored})
    except ValueError as error:
        raise ValueError(f"{path}: the log is damaged or cut short ({error})") from None
    if version is None:
        raise ValueError(f"{path}: {size:,} bytes is past the limit of {MAX_BYTES:,} for a log")
    raise ValueError(
        f"{path}: the log has version {version!r:.20}, and this olu reads 1 to {VERSION}"
    )


def _member(archive: dict[str, Stored], name: str) -> np.ndarray:
    if name not in archive:
        raise ValueError(f"it lacks {name!r}")
    return archive[name].read()


def _since_version_1(archive: dict[str, Stored]) -> dict[str, np.ndarray]:
    """What it lacks, as not measured. Its sample is taken to end at its last measured step."""
    sizes, steps, measured, entries, sample = (
        np.atleast_1d(_member(archive, name))
        for name in ("sizes", "steps", "measured", "ledger_steps", "sample")
    )
    last = max(len(sample), steps.max(initial=0) if steps.dtype.kind == "i" else 0)
    nothing, spectra = np.zeros(0, np.int64), np.zeros((0, 0, len(QUANTILES)))
    return {
        "lr": np.full(measured.shape, np.nan),
        "loss": np.full(entries.shape, np.nan),
        "sample_steps": np.arange(-len(sample), 0) + last + 1,
        "inspection_steps": nothing,
        "units": np.zeros(sizes.shape, np.int64),
        "dead_units": nothing.reshape(0, len(sizes)),
        "spectrum_owner": nothing,
        "gradient_spectrum": spectra,
        "update_spectrum": spectra,
    }


def _checked(arrays: dict[str, np.ndarray]) -> Log:
    lengths = {"quantiles": len(QUANTILES)}
    for field in dataclasses.fields(Log):
        array, (_, kind, *axes) = arrays[field.name], get_args(field.type)
        if array.dtype.kind != kind:
            raise ValueError(f"{field.name!r} holds {array.dtype}")
        if array.ndim != len(axes) or array.shape != tuple(
            map(lengths.setdefault, axes, array.shape)
        ):
            raise ValueError(f"the shape {array.shape} of {field.name!r} does not fit the rest")
    log = Log(**arrays)
    faults = {
        "names": not len(log.names) or len(set(log.names.tolist())) < len(log.names),
        "sizes": (log.sizes < 0).any(),
        "steps": (np.diff(log.steps, prepend=0) <= 0).any(),
        "measured": (log.measured < 0).any(),
        "ledger_steps": (np.diff(log.ledger_steps, prepend=0) < 0).any(),
        "ledger_source": str(log.ledger_source) not in ("probes", "uniform", "none")
        or (log.ledger_source == "none") != (len(log.ledger) == 0),
        "sample": not np.isfinite(log.sample).all(),
        "sample_steps": (np.diff(log.sample_steps, prepend=0) <= 0).any(),
        "sample_owner": ((log.sample_owner < 0) | (log.sample_owner >= len(log.names))).any(),
        "inspection_steps": (np.diff(log.inspection_steps, prepend=0) <= 0).any(),
        "units": (log.units < 0).any(),
        "dead_units": ((log.dead_units < 0) | (log.dead_units > log.units)).any(),
        "spectrum_owner": not np.isin(log.spectrum_owner, np.arange(len(log.names))).all(),
    }
    for name, fault in faults.items():
        if fault:
            raise ValueError(f"{name!r} has impossible values")
    return log
