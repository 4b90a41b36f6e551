"""Published scores, and scores from a user's CSV file."""

import pytest
from records import get_csv_rows, get_table_cells, mark_further_cases_slow, parse_markdown_table

from antiexplore.cli.main import main
from antiexplore.reporting.filters import Selection
from antiexplore.reporting.tables import score_table
from antiexplore.utils.errors import UserError

HEADER = "algorithm,dataset,mean,std\n"


def test_score_on_the_original_dataset_is_marked(write_runs):
    write_runs([60], dataset="halfcheetah-medium-v2")
    runs = write_runs([60], dataset="mine.hdf5", preset="halfcheetah-medium-v2")
    table = score_table(runs, methods=["sac_rnd (quoted)"])
    assert [(row["dataset"], row["SAC-RND (quoted)"]) for row in parse_markdown_table(table)] == [
        ("halfcheetah-medium", "66.4 ± 1.4"),
        ("mine.hdf5", "66.4 ± 1.4†"),
    ]
    assert "† Quoted on D4RL's original dataset (halfcheetah-medium-v2 for mine.hdf5)" in table
    assert "arXiv 2305.09836, Table 2 (SAC-RND)" in table


def test_quoted_average_needs_every_dataset_and_is_never_bold(write_runs):
    for name in ("hopper-medium-v2", "hopper-full-replay-v2"):
        write_runs([1, 2], "bc", f"{name}-regenerated.hdf5", preset=name)
        runs = write_runs([50, 51], dataset=f"{name}-regenerated.hdf5", preset=name)
    table = score_table(runs, methods=["sac_rnd", "bc", "edac (quoted)", "rorl (quoted)"], columns="method")
    assert [
        [row[key] for key in row if key not in ("BC", "data")] for row in parse_markdown_table(table)
    ] == [
        ["hopper-full-replay (regen.)", "**50.5 ± 0.7 (2)**", "105.4 ± 0.7†", ""],
        ["hopper-medium (regen.)", "**50.5 ± 0.7 (2)**", "101.6 ± 0.6†", "104.8 ± 0.1†"],
        ["average of 2", "**50.5**", "103.5†", ""],
        ["IQM of 2", "**50.5 [50.0, 51.0]**", "", ""],
    ]
    # CSV has no marks, so a quoted score stays under the dataset that it was measured on.
    rows = get_csv_rows(runs, methods=["rorl (quoted)"])
    assert (rows[-1]["dataset"], rows[-1]["score"]) == ("hopper-medium-v2", "104.8")


def test_method_with_few_published_scores_is_omitted_by_default(write_runs, capsys):
    write_runs([60], dataset="hopper-random-v2")
    [header, *_] = get_table_cells(write_runs([60]), published=True)
    assert "EDAC (quoted)" in header
    assert "IQL (quoted)" not in header
    assert "BC, CQL, IQL, TD3+BC" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--no-runs", "--published"])
def test_published_table_needs_no_runs(tmp_path, monkeypatch, capsys, flag):
    monkeypatch.chdir(tmp_path)
    main(["table", flag, "--dataset", "maze2d", "--method", "iql as I", "--method", "EDAC"])
    rows = parse_markdown_table(capsys.readouterr().out)
    assert rows[0] == {"dataset": "maze2d-large", "I": "61.7 ± 3.5", "EDAC": "95.6 ± 22.9"}
    assert rows[3:] == [{"dataset": "average of 3", "I": "46.2", "EDAC": "82.6"}]


def test_user_score_may_have_a_short_dataset_name(write_runs, tmp_path):
    (path := tmp_path / "quoted.csv").write_text(HEADER + "Mine,hopper-medium,7")
    assert get_table_cells(write_runs([60]), quote=path)[0]["Mine (quoted)"] == "7.0"
    path.write_text(HEADER + "Mine,hopper-medium,7\nMine,hopper-medium-v2,8")
    with pytest.raises(UserError, match="quotes Mine on hopper-medium-v2 twice"):
        score_table(tmp_path / "runs", quote=path)


def test_table_without_runs_rejects_options_for_runs():
    with pytest.raises(UserError, match="only quoted scores"):
        score_table(None, pick="beta")


def test_untuned_presets_are_quoted_from_untuned_runs(write_runs):
    sources = {row["algorithm"]: row["source"] for row in get_csv_rows(write_runs([60]), published=True)}
    assert {sources[f"{name} (quoted)"] for name in ("TD3+BC", "IQL", "CQL")} == {"corl-team/CORL README"}


def test_scores_are_not_quoted_beside_returns_or_another_measure(write_runs, capsys):
    runs = write_runs([60], score=None, dataset_score=None, success=0.5)
    [row] = get_table_cells(runs, published=True)
    assert (row["dataset"], list(row)) == ("hopper-medium (return)", ["dataset", "SAC-RND", "data"])
    assert "returns and no scores: hopper-medium-v2" in capsys.readouterr().err
    assert "91.1" not in score_table(runs, published=True, selection=Selection(measure="success"))


@pytest.mark.parametrize(
    "text",
    mark_further_cases_slow(
        [
            HEADER + "Mine,hopper-medium-v2,-12.5,1.5\niql,hopper-medium-v2,70,",
            "\ufeffTable 1\r\n\r\n Dataset ;Algorithm;STD;Mean;\r\n"
            "Hopper-Medium-v2;Mine;1,5;−12,5;\r\n;;;;\r\n"
            "hopper-medium-v2;IQL;-;70\r\nhopper-medium-v2;Unrun;;n/a",
            'algorithm\tdataset\tmean\tstd\n"Mine"\thopper-medium-v2\t-1.25e1\t1.5\nIQL\thopper-medium-v2\t70.0',
        ]
    ),
)
def test_user_scores_are_read_from_spreadsheet_exports(write_runs, tmp_path, text):
    (path := tmp_path / "quoted.csv").write_bytes(text.encode())
    runs = write_runs([60])
    [row] = get_table_cells(runs, quote=path)
    assert list(row.items())[3:] == [("IQL (quoted)", "70.0"), ("Mine (quoted)", "-12.5 ± 1.5")]
    assert "quoted.csv (IQL, Mine)" in score_table(runs, quote=str(path))
    assert get_table_cells(runs, quote=path, published=True)[-1]["IQL (quoted)"] == "70.0"


@pytest.mark.parametrize(
    ("text", "message"),
    mark_further_cases_slow(
        [
            ("method,task,score\na,b,1", "needs a header"),
            (HEADER, "no scores"),
            (HEADER + 'a,b,"1,234"', "line 2: mean 1,234 may be thousands"),
            (HEADER + "a,b,12,5,1,5", "line 2 has more cells"),
            (HEADER + "a,b,12 ± 1", "one plain number"),
            (HEADER + "a,b,1\na,b,2", "line 3 quotes a on b again"),
            (HEADER + ",b,1", "no algorithm"),
            (HEADER + "a,b,1,-1", "negative"),
            ("algorithm,dataset,mean,seeds\na,b,1,2.5", "positive integer"),
            ("algorithm,dataset,mean,Mean\na,b,1,2", "two columns named mean"),
        ]
    ),
)
def test_invalid_or_ambiguous_file_is_rejected(write_runs, tmp_path, text, message):
    (path := tmp_path / "quoted.csv").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        score_table(write_runs([60]), quote=path)


def test_absence_of_published_scores_is_reported(write_runs, capsys):
    score_table(write_runs([60], dataset="swimmer"), published=True)
    assert "no published scores" in capsys.readouterr().err
