"""Text for a character-level language model."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FEWEST_CHARACTERS = 1_000
MOST_CHARACTERS = 100_000_000
MOST_SYMBOLS = 16_384


@dataclass(frozen=True)
class Corpus:
    """Text as indices into its alphabet. The last tenth is held out.

    >>> corpus = Corpus.of("abc" * 400)
    >>> corpus.alphabet, len(corpus.training), corpus.validation[:4].tolist()
    ('abc', 1080, [0, 1, 2, 0])
    """

    alphabet: str
    training: np.ndarray
    validation: np.ndarray

    @classmethod
    def of(cls, text: str, name: str = "the text") -> "Corpus":
        """Index a string. `name` is what errors call it."""
        if not text.strip():
            raise ValueError(f"{name} is empty")
        if len(text) < FEWEST_CHARACTERS:
            raise ValueError(
                f"{name} is too short: {len(text):,} characters, "
                f"and training needs {FEWEST_CHARACTERS:,}"
            )
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"{name} is too long: the limit is {MOST_CHARACTERS:,} characters")
        points = np.frombuffer(unicodedata.normalize("NFC", text).encode("utf-32-le"), "<u4")
        present = np.zeros(points.max() + 1, bool)
        present[points] = True
        if present[0]:
            raise ValueError(f"{name} holds NUL bytes, so it is not plain text: save it as UTF-8")
        if (symbols := present.sum()) > MOST_SYMBOLS:
            raise ValueError(
                f"{name} has {symbols:,} different characters: the limit is {MOST_SYMBOLS:,}"
            )
        indices = (present.cumsum() - 1).astype(np.int16)[points]
        split = len(indices) - len(indices) // 10
        return cls("".join(map(chr, np.flatnonzero(present))), indices[:split], indices[split:])

    @classmethod
    def read(cls, path: Path | str | None = None) -> "Corpus":
        """A UTF-8 file, or by default the documentation topics that ship with Python."""
        if path is None:
            from pydoc_data.topics import topics

            # Topics quote one another whole, which would leak training text into validation.
            paragraphs = "\n\n".join(topics.values()).split("\n\n")
            return cls.of("\n\n".join(dict.fromkeys(paragraphs)))
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                return cls.of(file.read(MOST_CHARACTERS + 1), str(path))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
