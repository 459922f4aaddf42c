"""The sizes of arrays."""

import numpy as np

from latentcert.schema.base import Floats


def rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def norms(vectors: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
