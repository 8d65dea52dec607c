"""Text in an observation, such as a mission, as an array."""

import itertools
import re
import zlib

import numpy as np

BITS = 256


def encode(text: str) -> np.ndarray:
    """[BITS] flags: one for each word, and one for each pair of words in a row, at places given by a hash."""
    words = re.findall(r"\w+|\S", text)
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    flags = np.zeros(BITS, bool)
    flags[[zlib.crc32(term.encode()) % BITS for term in terms]] = True
    return flags
