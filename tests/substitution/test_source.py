"""Data as laboratories have it: lost trials, unlike sensors, shared clocks, and settings that do not suit it."""

import datetime
import json
import re
import tomllib

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import latentcert
from latentcert import InputError
from latentcert.inputs.measurements import repeat_share
from latentcert.inputs.splits import assign_splits
from tests import sensors
from tests.sensors import judge, related, sensed, shared_latent
from tests.substitution.conftest import FOLDS, LISTS, PANELS, named, verdict

pytestmark = pytest.mark.usefixtures("no_report")


def test_panels_are_chosen_by_the_seed_and_frozen(cli, tmp_path):
    study = sensors.write(tmp_path, shared_latent(np.random.default_rng(0)), panels=None)
    chosen = []
    for seed in (0, 1):
        assert cli("freeze", study, "--out", tmp_path / f"run{seed}", "--set", f"seed={seed}")[0] == 0
        chosen.append(tomllib.loads((tmp_path / f"run{seed}/study.toml").read_text())["protocol"]["panels"])
    assert chosen[0] != chosen[1]
    assert len({*chosen[0][0], *chosen[0][1]}) == 4


def test_every_fault_of_the_panels_is_listed_at_once(certify):
    queries = sensors.NAMES["queries"]
    with pytest.raises(
        latentcert.InputError, match=r'(?s)"q99", which is no query.*"q04", "q05" twice.*bridge is empty'
    ):
        certify(shared_latent(np.random.default_rng(0)), **{"protocol.panels": [[*queries[:6], "q99"], queries[4:]]})


def test_missing_measurements_are_named_or_dropped(certify):
    modalities = shared_latent(np.random.default_rng(0))
    modalities["sound"][1, 2, 0, 2] = modalities["touch"][90, 8, 1, 0] = np.nan
    with pytest.raises(
        latentcert.InputError,
        match=r'(?s)sound\.csv, row 30: entity "e001", query "q02".*touch\.csv, row 2179: entity "e090"',
    ):
        certify(modalities, **{"source.missing": "error"})
    assert (
        '2 entities lack a measurement and are dropped: "e001", "e090".'
        in certify(modalities, **{"source.missing": "drop"}).notes
    )


def test_a_lost_query_costs_that_query_alone(rng):
    data = related(rng)
    whole = judge(data, protocol=PANELS)[1]
    for values in data.values():
        values[rng.random(values.shape[:3]) < 0.1] = np.nan
    claims, metrics, opened = judge(data, protocol=PANELS)
    assert (claims["substitution"].verdict, len(opened.parts["train"].tables["entities"])) == ("SUPPORTED", 60)
    assert metrics["lost.test"] == np.isnan(opened.parts["test_responses"].arrays["responses"]).mean() > 0.05
    assert metrics["nmmse.test.sound.0"] == pytest.approx(whole["nmmse.test.sound.0"], abs=0.06)


@pytest.mark.parametrize(
    ("lose", "message"), [(np.s_[7], 'entity "7", query "0"'), (np.s_[5:, 4], 'lacks the query "4"')]
)
def test_an_entity_or_a_panels_query_that_a_sensor_never_measured_is_refused(lose, message, rng):
    data = related(rng)
    data["sound"][lose] = np.nan
    with pytest.raises(InputError, match=message):
        judge(data, protocol=PANELS)


def test_a_query_that_a_sensor_lost_for_every_entity_is_in_no_panel_and_no_response(rng):
    data = related(rng)
    data["touch"][:, 17], data["sound"][:, 6:] = np.nan, np.nan
    claims, _, opened = judge(data)
    assert (claims["substitution"].verdict, "17" in opened.parts["train"].facts["queries"]) == ("SUPPORTED", False)
    assert set(opened.cell.protocol.panel_queries) <= set("012345")


def test_labels_come_from_the_entities_table_or_else_from_the_measurements(rng):
    tables = {name: sensors.as_table(values) for name, values in shared_latent(rng).items()}
    number = np.arange(sensors.ENTITIES)
    labels = sensors.entities().with_columns(Session=number // 40, Group=number % 10 + 10 * (number // 19))
    listed = judge(tables, labels)
    assert listed[2].parts["dev"].tables["entities"]["session"].to_list() == ["1"] * 19
    tables["touch"] = tables["touch"].join(labels, on="entity")
    for entities in (None, labels.select("entity", "split", category=pl.lit(None))):
        logged = judge(tables, entities)
        assert logged[2].parts["dev"].tables["entities"].equals(listed[2].parts["dev"].tables["entities"])
        assert logged[1] == listed[1]


@pytest.mark.parametrize(("label", "values"), [("group", ["a", "b"]), ("split", ["train", "test"])])
def test_an_entity_with_two_groups_or_splits_in_the_measurements_is_refused(label, values, rng):
    tables = {name: sensors.as_table(each) for name, each in shared_latent(rng).items()}
    tables["sound"] = tables["sound"].with_columns(pl.Series(label, values).gather(tables["sound"]["repeat"]))
    with pytest.raises(InputError, match=f'sound.*row 2: the entity "e000" has a second {label}'):
        judge(tables)


@pytest.mark.parametrize("label", ["session", "category", "group", "split"])
@pytest.mark.parametrize("blank", [None, " ", '"', "NA", np.nan])
def test_a_label_that_only_some_entities_have_is_refused(label, blank, rng):
    table = pd.DataFrame(named(**{label: [blank if row % 20 else "train" for row in range(100)]}))
    with pytest.raises(InputError, match=rf'entities: the column "{label}" is empty.* 95 of 100 rows .*fill it down'):
        judge(related(rng), table)


def test_dates_in_merged_cells_are_refused_with_their_rows(rng, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "samples.xlsx") as book:
        sheet, form = book.add_worksheet(), book.add_format({"num_format": "yyyy-mm-dd"})
        sheet.write_column(0, 0, ["entity", *map(str, range(100))])
        sheet.write(0, 1, "Date")
        for day in range(5):
            sheet.merge_range(1 + 20 * day, 1, 20 + 20 * day, 1, datetime.date(2026, 3, 1 + day), form)
    with pytest.raises(InputError, match=r'samples\.xlsx.* 95 of 100 rows \(rows 3, 4, 5, …\).*"unknown"'):
        judge(related(rng), tmp_path / "samples.xlsx", source={"columns": {"Date": "session"}})


@pytest.mark.parametrize("label", ["session", "category", "group", "split"])
def test_a_label_that_only_some_measurements_have_is_refused(label, rng):
    tables = {name: sensors.as_table(each) for name, each in shared_latent(rng).items()}
    tables["sound"] = tables["sound"].with_columns(pl.when(entity="e000").then(pl.lit("train")).alias(label))
    with pytest.raises(InputError, match=f'sound.*: the column "{label}" is empty in'):
        judge(tables)


def test_none_and_sodium_are_categories(rng):
    opened = judge(related(rng), named(category=["None", "Na", "Li", "unknown"] * 25), unseal="never")[2]
    assert set(opened.parts["train"].tables["entities"]["category"]) == {"None", "Na", "Li", "unknown"}


@pytest.mark.parametrize("protocol", [{}, FOLDS])
def test_a_session_with_a_time_of_day_is_refused_before_anything_is_frozen(protocol, rng, tmp_path):
    times = [datetime.datetime(2026, 3, 1 + row % 5, 9 + row // 60, row % 60) for row in range(99)]
    with pytest.raises(InputError, match=r"100 entities in 99 sessions, so 98 .* the day alone"):
        latentcert.certify_substitution(
            related(rng), named(session=[*times, times[0]]), protocol=protocol, out=tmp_path / "run"
        )
    assert not (tmp_path / "run/frozen.json").exists()


def test_queries_that_only_some_sensors_have_are_named(rng):
    tables = {name: sensors.as_table(each) for name, each in shared_latent(rng).items()}
    tables["sound"] = tables["sound"].with_columns(pl.col("query").replace("q01", "q1"))
    (note,) = (each for each in latentcert.certify_substitution(tables, unseal="never").notes if "Only some" in each)
    assert re.search(r'sound\S* lacks "q01"', note)
    assert re.search(r'touch\S* lacks "q1"', note)
    tables["sound"] = tables["sound"].with_columns(pl.col("query").str.to_uppercase())
    with pytest.raises(InputError, match=r'touch\S* lacks "Q00".*spell them alike'):
        judge(tables)


def test_lists_of_repeats_are_averaged_over_those_that_are_present(rng):
    data = related(rng, repeats=5)
    for values in data.values():
        values[rng.integers(100, size=30), rng.integers(18, size=30), rng.choice([0, 2], 30), 3] = np.nan
    lists = judge(data, protocol={"evidence_repeat": [0, 1], "response_repeat": [2, 3, 4]})[1]
    by_hand = {}
    for name, values in data.items():
        lost = np.where(np.isnan(values).any(axis=3, keepdims=True), np.nan, values)
        by_hand[name] = np.stack([np.nanmean(lost[:, :, :2], 2), np.nanmean(lost[:, :, 2:], 2)], axis=2)
    assert lists["nmmse.test.sound.0"] == pytest.approx(judge(by_hand)[1]["nmmse.test.sound.0"])


def test_only_the_measurements_that_are_used_must_exist(rng):
    data = related(rng, repeats=5)
    expected = judge(data, protocol=PANELS)[1]["nmmse.test.sound.1"]
    data["touch"][7, :, 4] = data["sound"][:, :, 1] = np.nan
    assert judge(data | {"sound": data["sound"][:, :6]}, protocol=PANELS)[1]["nmmse.test.sound.1"] == expected
    assert judge(data | {"sound": data["sound"][:, :4]})[0]["substitution"].verdict == "SUPPORTED"


def test_one_embedding_for_each_entity_is_evidence(rng):
    latent = rng.standard_normal((100, 3))
    touch, embedding = sensed(latent, rng), sensed(latent, rng, features=30)[:, 0, 0]
    claims, metrics, _ = judge({"touch": touch, "image": embedding})
    table = named(**{f"e{index}": column for index, column in enumerate(embedding.T)})
    assert (claims["substitution"].verdict, metrics["nmmse.test.image.0"]) == (
        "SUPPORTED",
        metrics["nmmse.test.image.1"],
    )
    assert judge({"touch": touch, "image": table})[1]["nmmse.test.image.0"] == metrics["nmmse.test.image.0"]
    assert judge({"touch": touch, "image": rng.permutation(embedding)})[0]["substitution"].verdict != "SUPPORTED"
    with pytest.raises(InputError, match="name another modality"):
        judge({"image": embedding, "touch": touch})


def test_a_clock_that_two_sensors_log_is_refused_and_a_setting_of_the_query_is_not(rng):
    data = related(rng)
    for values, scale in zip(data.values(), (1, 1000), strict=True):
        values[..., 0] = scale * np.arange(18)[:, None]
    assert judge(data)[0]["substitution"].verdict == "SUPPORTED"
    for values, scale in zip(data.values(), (1, 1000), strict=True):
        values[..., 4] = scale * (1.8e9 + 5 * np.arange(3600).reshape(100, 18, 2) + 0.01 * rng.random((100, 18, 2)))
    with pytest.raises(InputError, match=r"feature 4 is also in .*a clock|A clock"):
        judge(data)


@pytest.mark.parametrize("lose", [np.s_[:, 0, 0], np.s_[::2, :, 0], np.s_[::3, :, 2]])
def test_a_clock_is_found_whichever_repeats_are_lost(lose, rng):
    data, clock = related(rng, 40, repeats=4), rng.random((40, 18, 4))
    for values in data.values():
        values[..., 0] = clock
    data["touch"][lose] = np.nan
    with pytest.raises(InputError, match="is also in"):
        judge(data, protocol=FOLDS | PANELS | LISTS)


def test_a_flag_that_both_sensors_raise_for_one_object_is_no_clock(rng):
    for values in (data := related(rng)).values():
        values[..., 0] = (np.arange(100) == 7)[:, None, None]
    assert verdict(data) == "SUPPORTED"


def test_a_fixed_bridge_scores_different_panels_on_the_same_responses(rng):
    data, bridge = related(rng), {"bridge": ["12", "15", "17"]}
    one, other = (
        judge(data, protocol=bridge | panels)[2].earlier["test_responses"].tables["errors"]
        for panels in (PANELS, {"panels": [["6"], ["7"]]})
    )
    assert one["population"].to_list() == pytest.approx(other["population"].to_list())
    assert one["error"].sum() < other["error"].sum()


@pytest.mark.parametrize(("given", "both"), [({"evidence_repeat": 1}, (1, 0)), ({"response_repeat": 0}, (1, 0))])
def test_a_repeat_that_is_not_set_avoids_the_one_that_is(given, both, rng):
    protocol = judge(related(rng), protocol=given)[2].cell.protocol
    assert (protocol.evidence_repeat, protocol.response_repeat) == both


def test_a_stray_value_and_dropped_entities_are_told(rng, tmp_path):
    data = related(rng)
    data["sound"][17, 4, 0, 2], data["touch"][:5] = 9999, np.nan
    certificate = latentcert.certify_substitution(data, source={"missing": "drop"}, out=tmp_path)
    (note,) = (note for note in certificate.notes if "usual range" in note)
    assert 'entity "17", query "4" has a value in feature 2' in note
    assert "Of 100 entities, 5 lacked a measurement" in json.loads((tmp_path / "dossier.json").read_text())["methods"]


def test_shares_set_the_sizes_of_the_splits(rng):
    parts = judge(related(rng), source={"shares": [5, 1, 4]})[2].parts
    assert [part.tables["entities"].height for part in parts.values()] == [50, 10, 40, 40]


def test_splits_keep_groups_whole_and_balance_categories():
    groups = pl.Series([f"g{i // 2}" for i in range(200)])
    categories = pl.Series([f"c{i // 50}" for i in range(200)])
    rows = pl.DataFrame({"group": groups, "category": categories, "split": assign_splits(groups, categories, 0)})
    assert rows.unique().height == 100
    assert sorted(rows.unique().group_by("category", "split").len()["len"]) == [5] * 8 + [15] * 4
    assert assign_splits(groups.reverse(), categories.reverse(), 0).reverse().equals(rows["split"])
    assert not assign_splits(groups, categories, 1).equals(rows["split"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": {"evidence_repeat": [0, 1], "response_repeat": 1}}, "share a repeat"),
        ({"protocol": {"response_repeat": [1, 7]}}, "has no repeat 7"),
        ({"protocol": PANELS | {"bridge": ["5", "6"]}}, '"5", which a panel holds too'),
        ({"protocol": {"folds": 60}}, "60 folds need 120"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, rng):
    with pytest.raises(InputError, match=message):
        judge(related(rng), **options)


def test_a_split_that_dropping_empties_says_so(rng):
    data, splits = related(rng), ["train"] * 90 + ["dev"] * 7 + ["test"] * 3
    data["sound"][97:] = np.nan
    with pytest.raises(InputError, match=r'test split has 0 .* after missing = "drop" left out 3'):
        judge(data, named(split=splits), {"missing": "drop"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"columns": {"Dat": "session"}}, r'columns names "Dat", which is no column of .* Did you mean "Date", in ent'),
        ({"ignore": ["Mass"]}, r'ignore names "Mass", which is no column of .* Did you mean "Mass \(g\)"'),
        ({"columns": {"Date": "sesion"}}, 'as "sesion", which is no label. Did you mean "session"'),
    ],
)
def test_a_slip_in_columns_or_ignore_is_refused(source, message, rng):
    with pytest.raises(InputError, match=message):
        judge(related(rng), named(**{"Date": ["Monday"] * 100, "Mass (g)": [1.0] * 100}), source=source)


def test_the_notes_say_which_columns_of_the_entities_table_were_read(rng):
    table = named(Material=["foam"] * 100, Date=["Monday"] * 100, Mass=[1.0] * 100)
    source = {"columns": {"MATERIAL": "category"}, "ignore": ["mass"]}
    notes = latentcert.certify_substitution(related(rng), entities=table, source=source, unseal="never").notes
    assert (
        'In entities, the columns read are "entity", "category". These columns were passed over: "date". '
        "If one is the group or session, say so in the setting columns."
    ) in notes


def test_a_query_of_two_settings_is_told_to_join_them(rng):
    data = {name: sensors.as_table(values) for name, values in shared_latent(rng).items()}
    with pytest.raises(InputError, match="join both settings into one query"):
        judge({name: table.rename({"repeat": "load"}) for name, table in data.items()})


def test_queries_that_are_numbers_can_be_given_as_numbers(rng):
    speed = pl.col("query").str.slice(1).cast(pl.Float64) / 2
    data = {
        name: sensors.as_table(each).with_columns(speed.cast(pl.String)) for name, each in shared_latent(rng).items()
    }
    protocol = judge(data, protocol={"panels": [[1, 0.5], [3, "4.0"]], "bridge": [2, 5]})[2].cell.protocol
    assert (protocol.panels, protocol.bridge) == ([["1.0", "0.5"], ["3.0", "4.0"]], ["2.0", "5.0"])
    with pytest.raises(InputError, match='names "7", which is no query'):
        judge(data, protocol={"panels": [[1], [7]]})


def test_each_wrong_setting_has_a_line_of_its_own(rng):
    with pytest.raises(InputError) as caught:
        judge(related(rng), protocol={"panels": [[True, True], [False]], "folds": 1})
    assert [line.count("should be") for line in str(caught.value).splitlines()] == [1, 1, 1]


def test_a_measurement_that_every_repeat_lost_does_not_hide_the_effect_of_lost_repeats():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(40, 3, 2))
    second = first + 5
    second[:20] = np.nan
    whole = repeat_share([first, second])
    first[0, 0] = np.nan
    assert whole > 0.5 and repeat_share([first, second]) == pytest.approx(whole, abs=0.02)
