import pytest

from tilefill.cli.prompts import prompt_from_file


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_blank_lines_around_a_prompt_are_dropped_and_its_own_spaces_kept(tmp_path, ending):
    path = tmp_path / "мой 歪.txt"
    path.write_bytes("\n \n  one\n\ntwo \n\t\n\n".replace("\n", ending).encode("utf-16"))
    assert prompt_from_file(path) == "  one\n\ntwo "
