"""Text as a vector, by the hashing trick (Weinberger et al. 2009). It needs no vocabulary."""

import functools
import hashlib
import itertools
import re

import numpy as np
import torch
from numpy.typing import NDArray

from alfcore.specs.tensor_spec import BoundedTensorSpec

TEXT_SPEC = BoundedTensorSpec(128, torch.float32, -1, 1)


def encode_text(text: str) -> NDArray[np.float32]:
    """Return the vector, `[128]`, that stands for a text in an observation.

    It is the mean code of the text's words and word pairs, where a code is the 128 bits of a
    BLAKE2b hash as -1 and 1. Saved policies depend on this encoding.
    """
    return _encoded(text).copy()


@functools.lru_cache(4096)  # a mission stays the same for a whole episode
def _encoded(text: str) -> NDArray[np.float32]:
    words = re.findall(r"\w+|\S", text.lower())
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    codes = (hashlib.blake2b(term.encode(errors="replace"), digest_size=16) for term in terms)
    bits = np.unpackbits(np.frombuffer(b"".join(code.digest() for code in codes), np.uint8))
    signs = 2 * bits.reshape(len(terms), TEXT_SPEC.numel).astype(np.float32) - 1
    return np.asarray(signs.sum(0) / max(len(terms), 1))
