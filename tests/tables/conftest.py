import pytest


@pytest.fixture(scope="session")
def table_files(tmp_path_factory):
    """A folder with the stores and the Parquet shards of table_cases.py."""
    import table_cases

    folder = tmp_path_factory.mktemp("tables")
    table_cases.main(folder)
    return folder
