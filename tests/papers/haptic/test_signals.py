import io

import numpy as np
import pandas as pd
import pytest
import scipy.io.wavfile
import scipy.signal

from benchmarks import haptic as benchmark
from latentcert.errors import InputError
from latentcert.papers.haptic.decoding import Log, read_log, rows_between
from latentcert.papers.haptic.features import cut_accel, cut_audio
from latentcert.papers.haptic.files import Condition, Scan
from latentcert.papers.haptic.signals import (
    SignalSettings,
    find_stroke,
    in_order,
    oversampling,
    resample,
    spatial_frequencies,
    welch,
)
from latentcert.papers.haptic.synthetic import Rig, uneven_clock
from latentcert.workers.scheduler import Scheduler

PAPER, RIG = SignalSettings(), Rig(seed=0, path_mm=90.0)
CYCLES = spatial_frequencies(PAPER)
FAST = Condition(45, 60, 500)


def stroke_of(condition, rig=RIG):
    content = rig.position_csv(condition, np.random.default_rng(0))
    return find_stroke(read_log(content, "position.csv", "XY", {}), PAPER.central_share)


def spectra(content, condition, settings=PAPER, rig=RIG, whole=False):
    return cut_accel(content, "scan.csv", stroke_of(condition, rig), settings, {}, whole).features().reshape(3, -1)


def ridges(condition, bins, rig=RIG):
    """A scan of a surface with one spatial frequency on each of the path's axes."""
    return rig.accel_csv(condition, lambda mm: np.sin(2 * np.pi * np.outer(CYCLES[bins], mm)), np.random.default_rng(1))


def tone(hertz, rate, channels=(0.5,)):
    file = io.BytesIO()
    wave = np.sin(2 * np.pi * hertz * np.arange(int(1.6 * rate)) / rate)
    scipy.io.wavfile.write(file, rate, (2**15 * np.outer(wave, channels)).round().astype(np.int16))
    return file.getvalue()


@pytest.mark.parametrize("speed", [20, 30, 40, 50, 60])
def test_a_planted_spatial_frequency_lands_in_its_bin_and_axis_at_every_speed_and_direction(speed):
    for direction in range(0, 360, 45):
        condition = Condition(direction, speed, 500)
        found = spectra(ridges(condition, [9, 33, 58]), condition)
        assert found.argmax(axis=1).tolist() == [9, 33, 58]
        assert max(found[1, 9], found[0, 33]) < min(found[0, 9], found[1, 33]) - 3


@pytest.mark.parametrize(("direction", "along"), [(0, (0, -1)), (90, (-1, 0))])
def test_heading_speed_and_stretch_come_from_the_positions(direction, along):
    stroke = stroke_of(Condition(direction, 30, 500))
    assert (np.cos(stroke.heading), np.sin(stroke.heading)) == pytest.approx(along, abs=1e-4)
    assert (stroke.speed, stroke.central_mm, stroke.middle) == pytest.approx((30, 60, 0.05 + 1.5), rel=1e-4)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_turned_sensor_gives_the_same_spectra_once_its_alignment_is_set(mirrored):
    content = ridges(FAST, [9, 33, 58])
    frame = pd.read_csv(io.BytesIO(content))
    seen = (frame.X + 1j * frame.Y).to_numpy() * np.exp(-1j * np.radians(30))
    turned = frame.assign(X=seen.real, Y=-seen.imag if mirrored else seen.imag).to_csv(index=False).encode()
    aligned = SignalSettings(sensor_angle=30.0, sensor_mirrored=mirrored)
    np.testing.assert_allclose(spectra(turned, FAST, aligned), spectra(content, FAST), atol=1e-6)
    assert spectra(turned, FAST)[1, 9] > spectra(content, FAST)[1, 9] + 3


def test_the_ends_of_the_path_do_not_count():
    def felt(mm):
        return np.where((mm < 14) | (mm > 76), np.sin(2 * np.pi * CYCLES[[20] * 3, None] * mm), 0)

    content = RIG.accel_csv(FAST, felt, np.random.default_rng(0))
    assert spectra(content, FAST).max() < -7


def test_the_generators_known_density_is_recovered():
    scan = Scan("3", Condition(135, 30, 1000), 0)
    found = 10 ** spectra(RIG.record("accel", scan), scan.condition)
    assert (found / RIG.density(scan, CYCLES)).mean(axis=1) == pytest.approx([1, 1, 1], abs=0.15)


def test_the_synthetic_clock_has_the_real_ones_faults():
    steps = np.diff(uneven_clock(10, np.random.default_rng(0)))
    assert steps.min() == 0 and 4e-3 < steps.max() <= 5.401e-3
    assert 1 / np.median(steps) == pytest.approx(8640, rel=0.02)


@pytest.mark.parametrize(("window", "hop"), [(500, 250), (333, 167), (4096, 100)])
def test_welch_equals_scipys(window, hop):
    signal = 3 + np.random.default_rng(0).standard_normal(9001)
    theirs = scipy.signal.welch(signal, 125.0, nperseg=window, noverlap=window - hop)[1]
    np.testing.assert_allclose(welch(signal, 125.0, window, hop), theirs, rtol=1e-9)


def test_the_whole_pipeline_equals_one_written_with_pandas_and_scipy(tmp_path):
    files, scheduler = benchmark.write_scans(tmp_path, 7), Scheduler()
    ours = benchmark.extracted(benchmark.checked(files, scheduler), scheduler)
    assert ours.shape == (7, 192 + 32)
    np.testing.assert_allclose(ours, [benchmark.plain_features(scan) for scan in files], rtol=0, atol=1e-6)


def test_parsing_only_the_central_rows_changes_no_bit():
    content = ridges(FAST, [9, 33, 58])
    for variant in (content, content.replace(b"\n", b"\r\n"), content.rstrip(), content + b"\n\n"):
        assert (spectra(variant, FAST) == spectra(content, FAST, whole=True)).all()
    rows = b"time,X\n1,0\n2,0\n3,0\n4,0\n5,0"
    assert rows_between(rows, "X", 2.5, 3) == b"time,X\n2,0\n3,0\n4,0\n"
    assert rows_between(rows, "X", 0, 9) == rows


def test_repeated_stamps_are_averaged_and_slight_disorder_is_sorted():
    log = Log("scan.csv", np.array([0, 0, 1, 3, 2, 3, 3, 4.0]), np.array([[1, 3, 5, 1, 7, 2, 6, 9.0]]))
    ordered = in_order(log, max_step_back=1)
    assert (ordered.times.tolist(), ordered.values.tolist()) == ([0, 1, 2, 3, 4], [[2, 5, 7, 3, 9]])
    with pytest.raises(InputError, match=r"scan\.csv: the clock goes back by 1 s"):
        in_order(log, max_step_back=0.5)


def test_a_tone_above_the_new_nyquist_rate_leaves_no_alias():
    times = np.arange(8600) / 8600

    def density(hertz):
        log = Log("", times, np.sin(2 * np.pi * hertz * times)[None])
        return welch(resample(log, 0.1, 4000, 5000.0, oversampling(8600, 5000))[0], 5000, 500, 250)

    assert density(1000).argmax() == 100
    assert density(4000).max() < 1e-5 * density(1000).max()


def test_resampling_holds_the_end_values_beyond_the_log():
    log = Log("", np.arange(100) / 8600, np.full((1, 100), -1.0))
    np.testing.assert_allclose(resample(log, 0.0, 57, 5000.0, 4), -1)


def test_a_scan_shorter_than_one_window_is_refused_by_name():
    short = Rig(seed=0, path_mm=25.0)
    with pytest.raises(InputError, match=r"scan\.csv is too short: the central stretch is 16\.7 mm.* 20 mm"):
        spectra(ridges(FAST, [1, 2, 3], short), FAST, rig=short)
    with pytest.raises(InputError, match=r"scan\.wav is too short"):
        cut_audio(tone(1000, 44100), "scan.wav", stroke_of(FAST, Rig(seed=0, path_mm=6.0)), PAPER)


@pytest.mark.parametrize("rate", [44100, 48000])
def test_a_high_tone_lands_in_its_band_with_its_power(rate):
    bands = cut_audio(tone(15000, rate), "scan.wav", stroke_of(FAST), PAPER).features()
    assert bands.argmax() == int(32 * np.log(15000 / 100) / np.log(18000 / 100))
    assert 10 ** bands.max() == pytest.approx(0.5**2 / 2, rel=1e-3)


def test_audio_too_slow_for_the_bands_is_refused_with_its_rate():
    with pytest.raises(InputError, match=r"scan\.wav is sampled at 16000 Hz.*18000 Hz\. Lower source\.audio_hz"):
        cut_audio(tone(1000, 16000), "scan.wav", stroke_of(FAST), PAPER)


def test_the_chosen_channel_is_used_and_silence_is_finite():
    stereo, stroke = tone(1000, 44100, (0.5, 0)), stroke_of(FAST)
    assert cut_audio(stereo, "scan.wav", stroke, PAPER).features().max() > -1
    assert (cut_audio(stereo, "scan.wav", stroke, SignalSettings(audio_channel=1)).features() == -20).all()
    with pytest.raises(InputError, match="has no channel 2"):
        cut_audio(stereo, "scan.wav", stroke, SignalSettings(audio_channel=2))


def test_settings_that_the_recording_cannot_serve_are_refused():
    with pytest.raises(InputError, match=r"needs a rate of 1920 Hz, but source\.rate_hz is 1000"):
        spectra(ridges(FAST, [1, 2, 3]), FAST, SignalSettings(rate_hz=1000.0))
    with pytest.raises(InputError, match="leaves a band empty"):
        cut_audio(tone(1000, 44100), "scan.wav", stroke_of(FAST), SignalSettings(audio_window=256))
