"""The digests that release c2fb6a2 gave. Users have posted such digests, so under version 1 none may move."""

import pytest

import latentcert
from tests.stored import cases

CASES = {
    "closure-carrier": "e4ea082dc604ec31287395e81538e657dfe9990ec5de8db8a4b6256f8f49c556",
    "closure-continuous": "541a4bb7149954f904919e9072723ad13a34f3f579f89eba8dfe86ea588eddf9",
    "closure-controlled": "9e822cdbf9e93c87c954fd234f5fe671712d04546319427cebdf7510f2445064",
    "closure-curved": "5db86207696c7c780027b2488646b31dd7cec7289034cbfcacab9d04db14d3d0",
    "closure-labels": "b432455496b9d584a4f82472a492c74461191a5c4843124908b1f08a9a095a02",
    "closure-numbers": "2096750031decc5d1812c6df7f5733b7a6e16f8e48e7878187121155d2455041",
    "closure-predictions": "da2710a87b4b865b0bad5304c6caa5a98bd5b0616b32696354eba239d02ce850",
    "closure-predictor": "9e1b3a738f5dde5b582d6e91e5e45d36137721104e0ee1257be64138807bb4de",
    "closure-prompts": "9989bdf764a5a7a0ce6bf31e02191bc1bf61f4722d67998bbbe42a4f358fb614",
    "closure-sealed": "b0fec0fc94b1af9597f124eeaf2d22f585f3e74730c3e03af0549973a6c77f77",
    "closure-stateless": "e7390609623ea6030181a6b452ceaffa0f74bfc8738792e017a96c73ab207460",
    "closure-sweep": "a0013016411cd3cfc353280214f3dfa718de6ea713ef78eab9f24d7d8230605d",
    "execution-executor": "ba656663b5692d2dce347179b0e0f35fccfd1a0a9b6c9c7ef53dc679979b47b7",
    "execution-ovens": "a1c9a158be9251d0316c19df17979df5fa420a6aa65b97948ac71caa912f83a4",
    "substitution-compiler": "4e28e6a98a7882582e0fae4653c1051d92eb800d05647ee8c65d23302c4de0ff",
    "substitution-sensors": "02ca239e696b8d59fc6c12de78494cfb13830d277ad69a30529dbeaf409cb836",
}

# The other presets need a language model or the recordings. These digests hold settings and counts, and no data.
PRESETS = {
    "carrier": "6113f086e1a8de14f418f21e3f616f83dbea1d3d81a4372f7eca2f74579fd15d",
    "carrier-stress": "5a611593ff606c5c82dd3232f19bb7ce09882279750c44ed1512975b52e19f68",
    "haptic-synthetic": "723581b949c661b6605942d9019ac445cbd8cee974c7eb7ef201cf62b403b257",
    "learned-s4": "4c6dd831c7671f4992b920785d8a5a0827c612fe48ecde08fcb250f8da44a4dc",
    "learned-s5": "00ea5964f6e2bd521fab1766928e554e003b0b1f041846dc267a6fcc958f135d",
    "learned-z11": "4bf0d2bc033658c364ae838300e69aa017d737c27fdf3e69b8c01d6f2597d38c",
    "oscillator": "9e2a5704207e9eff5f8100e43100a182e4039fce973dea0bc97cf3ae390f5dcb",
    "oscillator-sweep": "345c635d18e989e8498a06f942a23d901f852cf43e73802a814b5e10cca5bf1a",
}


class Planned(Exception):
    pass


def digest_of(start, monkeypatch):
    """The run is stopped once it has its plan."""

    def stop(plan, *_):
        raise Planned(plan.digest)

    monkeypatch.setattr("latentcert.api.run_plan", stop)
    with pytest.raises(Planned) as planned:
        start()
    return str(planned.value)


@pytest.mark.parametrize("case", CASES)
def test_a_study_keeps_its_digest(case, tmp_path, monkeypatch):
    version = {"method_version": 1}
    options = {"set": version} if (cases.FIXTURES / case / "inputs" / "study.toml").exists() else version
    assert digest_of(lambda: cases.run(case, tmp_path, **options), monkeypatch) == CASES[case]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_keeps_its_digest(preset, tmp_path, monkeypatch):
    assert (
        digest_of(lambda: latentcert.run(preset, tmp_path, set={"method_version": 1}), monkeypatch) == PRESETS[preset]
    )
