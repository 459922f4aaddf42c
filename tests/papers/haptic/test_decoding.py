import io

import numpy as np
import pytest

from latentcert.papers.haptic.decoding import read_log, read_sound


def test_a_log_with_the_data_sets_own_header_is_renamed_too():
    log = read_log(b"time,X,Y\n0,1,2\n1,3,4\n", "a.csv", "XY", {"X": "y", "Y": "x"})
    assert log.values.tolist() == [[2, 4], [1, 3]]


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
def test_every_kind_of_wav_decodes_as_libsndfile_decodes_it(container, subtype):
    soundfile, file = pytest.importorskip("soundfile"), io.BytesIO()
    soundfile.write(file, np.random.default_rng(0).uniform(-1, 1, (101, 2)), 8000, subtype, format=container)
    sound = read_sound(file.getvalue(), "scan.wav")
    assert sound.rate == 8000
    assert np.array_equal(sound.excerpt(7, 90, 1), soundfile.read(io.BytesIO(file.getvalue()))[0][7:97, 1])
