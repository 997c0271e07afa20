"""Bookkeeping for kernels that visit scattered rows. NumPy would take longer than the kernels."""

import numpy as np

from olu.kernels.cpu.cache import njit
from olu.kernels.program import COUNT, END, JOB_WIDTH, ROUND, START, STREAM


@njit
def number_rows(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order of first appearance, and each id's place among them."""
    bits = 4
    while 1 << bits < 4 * len(ids):
        bits += 1
    hashed = np.full(1 << bits, -1, np.int32)
    rows, places, found = np.empty_like(ids), np.empty_like(ids), 0
    for at, row in enumerate(ids):
        cell = (row * -7046029254386353131 >> 64 - bits) & len(hashed) - 1
        while hashed[cell] >= 0 and rows[hashed[cell]] != row:
            cell = (cell + 1) & len(hashed) - 1
        if hashed[cell] < 0:
            hashed[cell], rows[found] = found, row
            found += 1
        places[at] = hashed[cell]
    return rows[:found], places


@njit
def add_rows(values: np.ndarray, places: np.ndarray, sums: np.ndarray) -> None:
    """Sum the rows of `values` by their places, which `number_rows` gave, into empty `sums`."""
    filled = 0
    for at, place in enumerate(places):
        term, total = values[at], sums[place]
        if place == filled:
            filled += 1
            for column in range(len(term)):
                total[column] = term[column]
        else:
            for column in range(len(term)):
                total[column] += term[column]


@njit
def claim_behind(ids: np.ndarray, reached: np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows that have not reached round `now`, and their rounds. It moves them there.

    Ids out of range are passed over.
    """
    rows, rounds, found = np.empty_like(ids), np.empty_like(ids), 0
    for at, row in enumerate(ids):  # into the cache: below, a load waits for the one before
        rounds[at] = reached[row] if 0 <= row < len(reached) else 0
    for row in ids:
        if 0 <= row < len(reached):
            rows[found], rounds[found] = row, reached[row]
            found += reached[row] < now
            reached[row] = now
    return rows[:found], rounds[:found]


@njit
def row_jobs(rows: np.ndarray, rounds: np.ndarray, end: int, width: int, size: int) -> np.ndarray:
    """Jobs of at most `size` for rows of tensor 0, whose streamed values lie one after another."""
    jobs = np.zeros((len(rows) * -(-width // size), JOB_WIDTH), np.int64)
    number = 0
    for at, row in enumerate(rows):
        for offset in range(0, width, size):
            job = jobs[number]
            job[START], job[STREAM] = row * width + offset, at * width + offset
            job[COUNT], job[ROUND], job[END] = min(size, width - offset), rounds[at], end
            number += 1
    return jobs
