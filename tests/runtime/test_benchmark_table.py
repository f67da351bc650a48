from comfyui_kiln.runtime.diagnostics.benchmark import Contender, as_table


def test_ratios_are_taken_within_a_round_and_noise_is_named():
    eager = Contender("eager", None, [2.0, 4.0, 2.0])
    clear, unclear = Contender("inductor", None, [1.0, 2.5, 0.8], 40), Contender("iree", None, [1.9, 4.4, 2.0], 40)
    lines = as_table([eager, clear, unclear], 20).splitlines()
    cells = [[cell.strip() for cell in line.split("|")] for line in lines[3:5]]
    assert [(row[3], row[4], row[8]) for row in cells] == [
        ("2.00×", "1.60 to 2.50", "2"),
        ("1.00×", "0.91 to 1.05", "unclear"),
    ]
    assert [line.split()[3] for line in lines if line.startswith("Noise")] == ["iree"]
