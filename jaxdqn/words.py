"""Encodes text in an observation, such as a mission, as an array."""

import itertools
import re
import zlib

import numpy as np

BITS = 256


def encode(text: str) -> np.ndarray:
    """A hashed bag of words [BITS]: each word, and each pair of adjacent words, sets one flag."""
    words = re.findall(r"\w+|\S", text)
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    flags = np.zeros(BITS, bool)
    flags[[zlib.crc32(term.encode()) % BITS for term in terms]] = True
    return flags
