import pytest

import distlog
from distlog.logger.rank_log import RankLog
from tests.support.logs import quiet


@pytest.mark.parametrize(
    ("seen", "folder"), [("the run", "writer"), ("another run", "own"), ("nothing", "own")]
)
def test_the_file_goes_to_the_writers_directory_only_if_this_rank_sees_it(tmp_path, seen, folder):
    run_id = "on another disk"
    if seen != "nothing":
        quiet(tmp_path / "writer").close()
    if seen == "the run":
        run_id = distlog.read(tmp_path / "writer").id
    rank_log = RankLog(tmp_path / "own", 3, lambda path: None)
    rank_log.settle((str(tmp_path / "writer"), run_id))
    rank_log.open(None)
    rank_log.write(distlog.sinks.Message(7, 3, "info", "hello", 0))
    rank_log.flush()
    assert list(tmp_path.glob("*/logs/rank3.log")) == [tmp_path / folder / "logs/rank3.log"]
    assert rank_log.path.read_text().endswith("INFO step 7: hello\n")
