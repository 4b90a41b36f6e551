import pytest

from antiexplore.storage.migrations import RELEASED_ALGORITHM_HASHES, migrate_metadata, reconcile_metadata


def make_metadata(settings=(), **fields):
    return {
        "format": 2,
        "algorithm": "sac_rnd",
        "algorithm_hash": RELEASED_ALGORITHM_HASHES["sac_rnd"],
        "dataset": "log.npz",
        "data_hash": "d",
        "settings": dict(settings),
        "config": dict(settings),
        "changed": [],
        **fields,
    }


def test_run_without_units_and_its_parent_become_raw():
    migrated = migrate_metadata(make_metadata(format=1, parent={"settings": {}}))
    assert migrated["settings"] == migrated["config"] == migrated["parent"]["settings"] == {"units": "raw"}


@pytest.mark.parametrize(
    ("units", "expected_changed"), [("standard", ["gamma"]), ("raw", ["units", "gamma"])]
)
def test_auto_run_of_the_shipped_file_becomes_sac_rnd_auto(units, expected_changed):
    migrated = migrate_metadata(
        make_metadata({"beta": "auto", "units": units}, changed=["units", "beta", "gamma"])
    )
    assert (migrated["algorithm"], migrated["algorithm_version"]) == ("sac_rnd_auto", 1)
    assert migrated["changed"] == expected_changed
    assert migrate_metadata(migrated) == migrated


@pytest.mark.parametrize("fields", [{"algorithm": "mine"}, {"algorithm_hash": "edited"}])
def test_auto_run_of_user_code_keeps_its_name_and_has_no_version(fields):
    metadata = make_metadata({"beta": "auto"}, **fields)
    migrated = migrate_metadata(metadata)
    assert (migrated["algorithm"], migrated["algorithm_version"]) == (metadata["algorithm"], None)


@pytest.mark.parametrize(
    ("name", "run_format", "suffix"),
    [("maze2d-umaze-v1", 2, " (unverified)"), ("maze2d-umaze-v1", 3, ""), ("antmaze-umaze-v2", 2, "")],
)
def test_old_run_on_a_dataset_without_checksum_is_marked(name, run_format, suffix):
    assert migrate_metadata(make_metadata(dataset=name, format=run_format))["dataset"] == name + suffix


@pytest.mark.parametrize(("new_values", "expected"), [("aa", "a"), ("ab", None)])
def test_old_run_gains_an_identity_field_only_if_newer_runs_agree(new_values, expected):
    runs = [make_metadata(), *(make_metadata(data_structure_hash=value) for value in new_values)]
    assert reconcile_metadata(runs)[0].get("data_structure_hash") == expected


@pytest.mark.parametrize(("old_version", "expected"), [("4.0", {"mujoco": "4.0"}), ("3.2", None)])
def test_old_run_gains_package_versions_unless_it_recorded_others(old_version, expected):
    runs = [
        make_metadata(versions={"mujoco": old_version}),
        make_metadata(simulator_packages={"mujoco": "4.0"}),
    ]
    assert reconcile_metadata(runs)[0].get("simulator_packages") == expected


@pytest.mark.parametrize(("new_values", "expected"), [((1, 1), 1), ((1, 3), None)])
def test_old_run_gains_a_newer_option_only_if_its_default_is_unambiguous(new_values, expected):
    runs = [make_metadata(), *(make_metadata({"n_step": value}) for value in new_values)]
    assert reconcile_metadata(runs)[0]["settings"].get("n_step") == expected


def test_raw_units_count_as_changed_once_the_default_is_standard():
    old, new = make_metadata({"units": "raw"}), make_metadata({"units": "standard"})
    assert reconcile_metadata([old])[0]["changed"] == []
    assert [run["changed"] for run in reconcile_metadata([old, new])] == [["units"], []]
