import runpy
from pathlib import Path


def test_the_table_of_operations_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "list_operations.py"))
    assert tool["PAGE"].read_text().endswith(tool["table"]()), "Run `python tools/list_operations.py`."
