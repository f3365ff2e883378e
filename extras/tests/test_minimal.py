from extras import minimal


def test_it_learns_to_write_numbers_backwards(run_main):
    rows = [line.split(" -> ") for line in run_main(minimal).splitlines() if "->" in line]
    assert len(rows) == 5 and all(answer == question[::-1] for question, answer in rows)
