"""A log of who runs what, and how it ended, in an Optuna storage that processes may share."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import optuna
from optuna.storages import InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend

from olu.errors import one_line
from olu.files import require_writable

FILE = "runs.jsonl"
STUDY = "olu.compare"
ATTEMPTS = 6


class Log:
    """Results and claims by key. Entries are only added, and the first for a key is the one.

    A claim tells other processes to choose other work. It never binds them, so a process that dies
    blocks nobody.
    """

    def __init__(self, folder: Path | None = None, storage: Any = None) -> None:
        self._me, self._read = secrets.token_hex(8), 0
        self._results: dict[str, Any] = {}
        self._claims: dict[str, dict[str, Any]] = {}
        if folder is not None:
            require_writable(folder)
        if storage is None and folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._study = _study(_journal(folder.resolve() / FILE))
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{folder / FILE} is not a log of runs: {error}") from None
        else:
            self._study = _shared_study(storage)
        self.refresh()

    def refresh(self) -> None:
        """Read what other processes have added."""
        for trial in self._study.get_trials(deepcopy=False)[self._read :]:
            event, key = trial.user_attrs["event"], trial.user_attrs["key"]
            if event == "result":
                self._results.setdefault(key, trial.user_attrs["data"])
            elif event == "claim":
                self._claims.setdefault(key, trial.user_attrs)
            elif self._claims.get(key, {}).get("worker") == trial.user_attrs["worker"]:
                del self._claims[key]
            self._read += 1

    def result(self, key: str) -> Any:
        """What was recorded under this key, or None."""
        return self._results.get(key)

    def record(self, key: str, result: Any) -> Any:
        """Add a result unless there is one, and return the one that stands."""
        if key not in self._results:
            self._add("result", key, result)
        return self._results[key]

    def remember(self, key: str, result: Any) -> None:
        """Hold a result for this process alone, so that a later one tries again."""
        self._results.setdefault(key, result)
        self.release(key)

    def claimed(self, key: str) -> Any:
        """What the process that took this key said that it runs, or None."""
        return self._claims.get(key, {}).get("data")

    def claim(self, key: str, about: Any) -> bool:
        """Take a key. False if another process came first."""
        self._add("claim", key, about)
        return self._claims.get(key, {}).get("worker") == self._me

    def release(self, key: str) -> None:
        """Give up a claim, if it is this process's."""
        self._add("release", key, None)

    def _add(self, event: str, key: str, data: Any) -> None:
        entry = {"event": event, "key": key, "data": data, "worker": self._me}
        self._study.add_trial(optuna.create_trial(value=0.0, user_attrs=entry))
        self.refresh()


def _study(storage: Any) -> optuna.Study:
    try:
        return optuna.load_study(storage=storage, study_name=STUDY)
    except KeyError:
        return optuna.create_study(storage=storage, study_name=STUDY, load_if_exists=True)


def _shared_study(storage: Any) -> optuna.Study:
    # Processes that start together collide in making the tables, with errors of the driver's own.
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(Exception):
            return _study(InMemoryStorage() if storage is None else storage)
        time.sleep(secrets.SystemRandom().uniform(0, 0.5))
    try:
        return _study(storage)
    except Exception as error:
        cause = one_line(error.__cause__ or error).replace(str(storage), "its URL")
        raise ValueError(f"cannot open the storage: {cause}") from None


def _journal(path: Path) -> JournalStorage:
    # The system frees this lock when its holder is killed. Optuna's own would stay behind.
    lock: Any = filelock.FileLock(path.with_suffix(".lock"))
    with lock, path.open("a+b") as file:
        file.seek(0)
        text = file.read()
        if text.startswith(b'{"op_code"'):
            file.truncate(text.rfind(b"\n") + 1)  # a full disk can leave half a line
        elif text:
            raise ValueError("it holds something else")
    return JournalStorage(JournalFileBackend(str(path), lock))


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna announces every study that it makes."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
