import numpy as np
import pandas as pd
import pytest
from table_helpers import assert_transitions, get_load_error, make_table, write_shards, write_table

from antiexplore.data.loading import load_dataset

TABLE = make_table()
UNNUMBERED = TABLE.drop(columns="step")
TIMES = pd.Series(pd.date_range("2025-03-11 18:00", periods=len(TABLE), freq="h"))


def reverse_episodes(table):
    return table[::-1].sort_values("episode", kind="stable")


@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        TIMES.dt.tz_localize("Asia/Tokyo"),
        TIMES.astype(str),
        TIMES.dt.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        TIMES.dt.strftime("%Y-%m-%d %H:%M+02:00"),
        TIMES.dt.strftime("%Y/%m/%d %H:%M"),
        TIMES.dt.strftime("%d.%m.%Y %H:%M"),
        TIMES.dt.strftime("%d/%m/%Y %H:%M:%S"),
        TIMES.dt.strftime("%m/%d/%y %I:%M %p"),
        pd.Series(pd.date_range("2025-01-01", periods=len(TABLE)).date),
    ],
    ids=lambda times: repr(times[0]),
)
def test_dates_order_the_rows_of_dataframes_and_csv_files(tmp_path, times):
    table = reverse_episodes(UNNUMBERED.assign(time=times))
    assert_transitions(load_dataset(table), TABLE)
    assert_transitions(load_dataset(write_table(table, tmp_path / "steps.csv")), TABLE)


def test_no_transition_crosses_an_outage_in_a_table_without_episodes():
    table = make_table([60], ()).drop(columns=["episode", "step"]).assign(time=TIMES.astype(str))
    data = load_dataset(table.drop(range(20, 30))).transitions
    np.testing.assert_array_equal(data.next_states[:, 0], np.float32(table.obs_0[np.r_[1:20, 31:60]]))


@pytest.mark.parametrize("row", [0, 40, len(TABLE) - 1])
@pytest.mark.parametrize("cell", ["0", "error", "2025-02-30 00:00:00", None])
def test_one_invalid_timestamp_is_located(tmp_path, cell, row):
    table = UNNUMBERED.assign(time=TIMES.astype(str))
    table.loc[row, "time"] = cell
    assert f"at row {row}" in get_load_error(table)
    assert f"at line {row + 2}" in get_load_error(write_table(table, tmp_path / "steps.csv"))


@pytest.mark.parametrize(
    ("row", "date"), [(30, "1970-01-01"), (30, "2052-03-11"), (0, "2052-03-11"), (23, "1970-01-01")]
)
def test_one_valid_but_stray_timestamp_is_located(row, date):
    table = UNNUMBERED.assign(time=TIMES)
    table.loc[row, "time"] = pd.Timestamp(date)
    assert f"at row {row} is out of order" in get_load_error(table)


def test_late_row_with_a_correct_timestamp_is_sorted():
    table = UNNUMBERED.assign(time=TIMES)
    assert_transitions(load_dataset(pd.concat([table.drop(10), table.loc[[10]]])), TABLE)


def test_dates_that_may_be_day_first_or_month_first_raise():
    times = (TIMES - pd.Timedelta(days=9)).dt.strftime("%d/%m/%Y %H:%M")
    assert "the day or the month may come first" in get_load_error(UNNUMBERED.assign(time=times))


def test_time_column_with_no_dates_is_reported_as_unused(capsys):
    assert_transitions(load_dataset(UNNUMBERED.assign(time="morning")), TABLE)
    assert "'time' holds neither numbers nor dates" in capsys.readouterr().err


@pytest.mark.parametrize("has_episodes", [True, False])
@pytest.mark.parametrize(
    ("zone", "start", "interval", "row_count"),
    [
        ("Europe/Berlin", "2024-10-26 12:00", "h", 40),
        ("America/New_York", "2024-11-03 00:00", "10min", 60),
        ("Australia/Sydney", "2025-04-06 00:00", "15min", 40),
        ("Europe/London", "2024-03-25 00:00", "h", 5300),  # includes both changes of the year
    ],
)
def test_local_times_load_across_daylight_saving_changes(
    zone, start, interval, row_count, has_episodes, capsys
):
    table = make_table([row_count], ())
    times = pd.date_range(start, periods=row_count, freq=interval, tz=zone).tz_localize(None)
    source = table.drop(columns=["step"] if has_episodes else ["step", "episode"]).assign(time=times)
    assert_transitions(load_dataset(source), table)
    assert "daylight saving time" in capsys.readouterr().err


def test_duplicate_row_on_an_ordinary_day_is_not_a_clock_change():
    table = UNNUMBERED.assign(time=TIMES)
    assert "at row 5 and at row 6" in get_load_error(pd.concat([table[:6], table[5:]]))


@pytest.mark.parametrize("name", ["time", "timestep"])
def test_durations_do_not_reorder_episodes(name, capsys):
    durations = np.random.default_rng(0).gamma(9, 1, len(TABLE))
    assert_transitions(load_dataset(UNNUMBERED.assign(**{name: durations})), TABLE)
    assert f"{name!r} decreases within an episode" in capsys.readouterr().err


def test_hour_of_day_does_not_reorder_episodes():
    assert_transitions(load_dataset(UNNUMBERED.assign(time=(TABLE.step + 6) % 24)), TABLE)


@pytest.mark.parametrize("shuffle", [reverse_episodes, lambda table: table.sample(frac=1, random_state=0)])
def test_numeric_time_reorders_rows_only_if_described(shuffle):
    table = shuffle(UNNUMBERED.assign(time=0.1 * TABLE.step))
    assert "'time' decreases at row" in get_load_error(table)
    assert_transitions(load_dataset(table, columns={"time": "time"}), TABLE)


def test_numeric_time_that_restarts_separates_episodes():
    assert_transitions(load_dataset(UNNUMBERED.drop(columns="episode").assign(t=0.1 * TABLE.step)), TABLE)


@pytest.mark.parametrize(
    ("dropped_names", "with_next"),
    [(["step"], False), (["episode"], False), (["episode", "step"], False), (["episode", "step"], True)],
)
def test_episodes_continue_across_shards(tmp_path, dropped_names, with_next):
    table = make_table(terminal_episodes=range(4), with_next=with_next)
    assert_transitions(load_dataset(write_shards(table.drop(columns=dropped_names), tmp_path, 7)), table)


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("step", [None, "step", "global"])
def test_files_without_an_episode_column_may_be_episodes(tmp_path, step, with_next):
    table = make_table(with_next=with_next)
    source = table.assign(step=table.index) if step == "global" else table
    for episode, rows in source.groupby("episode"):
        write_table(
            rows.drop(columns=["episode"] if step else ["episode", "step"]), tmp_path / f"{8 + episode}.csv"
        )
    assert_transitions(load_dataset(tmp_path), table)


@pytest.mark.parametrize("dropped_names", [[], ["step"]])
def test_files_that_each_number_episodes_from_zero_are_not_merged(tmp_path, dropped_names):
    source = TABLE.assign(episode=TABLE.episode % 2).drop(columns=dropped_names)
    write_table(source[TABLE.episode < 2], tmp_path / "monday.csv")
    write_table(source[TABLE.episode >= 2], tmp_path / "tuesday.csv")
    assert_transitions(load_dataset(tmp_path), TABLE)


def test_episodes_that_workers_may_number_separately_need_a_description():
    table = UNNUMBERED.assign(worker=TABLE.episode // 2, episode=TABLE.episode % 2)
    assert "each 'worker' may number its own" in get_load_error(table)
    assert_transitions(load_dataset(table, columns={"episode": ["worker", "episode"]}), TABLE)


def interleave_episodes(table):
    return table.loc[TABLE.sort_values(["step", "episode"]).index]


def test_interleaved_workers_with_unique_episode_labels_need_no_description():
    table = interleave_episodes(UNNUMBERED.assign(worker_id=TABLE.episode % 2))
    assert_transitions(load_dataset(table), TABLE)


@pytest.mark.parametrize("clock", [{"step": TABLE.step}, {"time": TIMES[TABLE.step].to_numpy()}])
def test_workers_that_repeat_the_steps_of_a_label_have_their_own_episodes(clock):
    table = UNNUMBERED.assign(worker=TABLE.episode // 2, episode=TABLE.episode % 2, **clock)
    dataset = load_dataset(interleave_episodes(table))
    assert_transitions(dataset, TABLE)
    assert "each 'worker' repeats the steps of 'episode'" in dataset.load_report.repairs[0]


@pytest.mark.parametrize("times", [TABLE.step // 4, TIMES[TABLE.step // 4].to_numpy()])
def test_coarse_times_keep_the_order_of_interleaved_episodes(times):
    table = UNNUMBERED.assign(time=times, worker_load=TABLE.obs_0)
    assert_transitions(load_dataset(interleave_episodes(table)), TABLE)


def test_coarse_times_beside_a_constant_observation_are_not_duplicate_rows():
    table = UNNUMBERED.assign(obs_0=TABLE.episode, obs_1=1.0)
    assert_transitions(load_dataset(table.assign(time=TABLE.step // 4)), table)


@pytest.mark.parametrize("name", ["steps", "timestep"])
def test_integer_measurements_named_like_a_step_do_not_sort_episodes(name):
    values = np.random.default_rng(0).permutation(9000)[: len(TABLE)]
    dataset = load_dataset(UNNUMBERED.assign(**{name: values}))
    assert_transitions(dataset, TABLE)
    assert f"{name!r} decreases within an episode" in dataset.load_report.warnings[0]
    shuffled = TABLE.sample(frac=1, random_state=0).sort_values("episode", kind="stable")
    assert_transitions(load_dataset(shuffled.rename(columns={"step": name})), TABLE)


def test_step_that_restarts_within_a_label_is_reported():
    dataset = load_dataset(TABLE.assign(step=TABLE.step % 12))
    assert len(dataset.episode_returns) == 8
    assert "'step' starts a new episode 4 times" in dataset.load_report.warnings[0]


@pytest.mark.parametrize("time_format", ["%Y-%m-%d %H:%M:%S UTC", "%d %b %Y %H:%M"])
def test_exported_date_formats_order_the_rows(time_format):
    assert_transitions(
        load_dataset(reverse_episodes(UNNUMBERED.assign(time=TIMES.dt.strftime(time_format)))), TABLE
    )


def test_label_with_leading_zeros_continues_across_csv_shards(tmp_path):
    labels = np.array(["00a", "012", "01f", "020"])[TABLE.episode]
    assert_transitions(
        load_dataset(write_shards(UNNUMBERED.assign(episode=labels), tmp_path, 10, ".csv")), TABLE
    )


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("first_zero_step", [0, 8])
def test_episode_0_may_rest_at_zero_between_other_episodes(with_next, first_zero_step):
    table = make_table(with_next=with_next).drop(columns="step")
    is_zero = (TABLE.episode == 0) & (TABLE.step >= first_zero_step)
    table.loc[is_zero, table.filter(regex="obs|action|reward").columns] = 0
    table.loc[is_zero.shift(-1, fill_value=False), table.filter(regex="^next_").columns] = 0
    assert_transitions(load_dataset(interleave_episodes(table)), table)
    descending = table.sort_values("episode", ascending=False, kind="stable")
    assert_transitions(load_dataset(descending), descending)


@pytest.mark.parametrize("with_step", [False, True])
def test_first_episode_continues_across_array_shards(tmp_path, with_step):
    table = TABLE if with_step else UNNUMBERED
    for index, part in enumerate([table[:10], table[10:20], table[20:]]):
        np.savez(tmp_path / f"part_{index}.npz", observations=part[["obs_0", "obs_1"]], **part)
    assert_transitions(load_dataset(tmp_path), TABLE)


def test_array_files_that_restart_their_labels_are_reported(tmp_path):
    for index, part in UNNUMBERED.assign(episode=TABLE.episode % 2).groupby(TABLE.episode // 2):
        np.savez(tmp_path / f"part_{index}.npz", observations=part[["obs_0", "obs_1"]], **part)
    dataset = load_dataset(tmp_path)
    assert_transitions(dataset, TABLE)
    assert "every file starts 'episode' from the same value" in dataset.load_report.repairs[0]
