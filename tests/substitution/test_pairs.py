"""With three sensors, each pair's verdict is shown beside the headline."""

import pytest

from tests import sensors


@pytest.mark.parametrize("third", [True, False])
def test_the_first_screens_give_each_pairs_verdict(third, cli, rng, tmp_path):
    data = sensors.shared_latent(rng) | ({"smell": rng.standard_normal((95, 12, 2, 4))} if third else {})
    _, printed, _ = cli("run", sensors.write(tmp_path, data), "--set", "unseal=always", "--out", tmp_path / "run")
    header = (tmp_path / "run/report.html").read_text("utf-8").split("</header>")[0]
    pairs = "SUPPORTED: sound with touch. NOT_SUPPORTED: smell with sound; smell with touch."
    assert [pairs in " ".join(text.split()) for text in (printed, header)] == [third] * 2
    assert ("Pairs" in printed) == third
