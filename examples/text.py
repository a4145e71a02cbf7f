"""Text for the training examples, cut into words."""

from __future__ import annotations

import codecs
import collections
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes; save it as UTF-8 text")
    return unicodedata.normalize("NFC", text)


def load_tokens(path: Path | None, vocabulary: int, least: int) -> np.ndarray:
    """Number the words and punctuation marks by frequency. Those too rare to fit become 0."""
    words = re.findall(r"\w+|\S", read_text(path) if path else "\n".join(topics.values()))
    if len(words) < least:
        raise ValueError(f"{path} has {len(words)} words; training needs at least {least}")
    common = collections.Counter(words).most_common(vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    return np.array([numbers.get(word, 0) for word in words], np.int64)


def batches(tokens: np.ndarray, size: int, length: int) -> Iterator[np.ndarray]:
    """Random runs of `length` tokens, the same ones every time."""
    rng = np.random.default_rng(0)
    while True:
        yield tokens[rng.integers(0, len(tokens) - length + 1, (size, 1)) + np.arange(length)]
