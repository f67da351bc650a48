import numpy as np
import pytest

from card_check.figures import LORA, PLAIN, Figure
from card_check.schedule import FAILED, Part, Room
from card_check.table import make_table
from cases import CORE, DEFAULTS, EAGER, INDUCTOR, PUBLISHED


def figure(setting, contender, value, seconds=0.2, compiled=1.0, problems=()):
    share = None if contender == EAGER else compiled
    return Figure(
        "wan",
        setting,
        contender,
        2 + seconds,
        8 * seconds,
        seconds,
        0.5,
        share,
        list(problems),
        np.full(4, value, np.float32),
    )


def table(*figures, with_lora=1.2, parts=()):
    return make_table(PUBLISHED, [*figures, figure(LORA, EAGER, with_lora), figure(PLAIN, EAGER, 1.0)], parts, 0.1)


def test_a_figure_is_set_against_eager_in_the_same_setting():
    made = table(figure(LORA, INDUCTOR, 1.212, seconds=0.08))
    assert not made.has_failure
    assert str(made).splitlines()[-1] == (
        "| Wan 1.3B, 480×480×33, 7 steps | LoRA | Kiln inductor "
        "| 2080.0 ms, 1.06× | 640.0 ms, 2.50× | 80.0 ms, 2.50× | 1e-02 | 100% | 50% | ok |"
    )


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (figure(PLAIN, INDUCTOR, 1.0, compiled=0.0), "no compiled code ran"),
        (figure(PLAIN, CORE, 1.0, compiled=0.0), "no compiled code ran"),
        (figure(PLAIN, INDUCTOR, 1.15), "differs from eager"),
        (figure(PLAIN, DEFAULTS, 1.15), "differs from eager"),
        (figure(LORA, INDUCTOR, 1.1), "differs from eager"),
        (figure(PLAIN, INDUCTOR, np.nan), "not finite"),
        (figure(PLAIN, INDUCTOR, 1.0, problems=["ResBlock: crash"]), "ResBlock: crash"),
    ],
    ids=["uncompiled", "core uncompiled", "wrong", "wrong by default", "half a LoRA", "NaN", "failed build"],
)
def test_what_fails_the_check(bad, words):
    made = table(bad)
    assert made.has_failure
    assert words in str(made)


def test_the_defaults_may_stay_uncompiled_and_the_table_says_so():
    made = table(figure(PLAIN, DEFAULTS, 1.0, compiled=0.0))
    assert not made.has_failure
    assert "stayed uncompiled" in str(made)


def test_a_lora_must_change_eagers_result():
    assert table(with_lora=1.001).has_failure


def test_a_failed_part_stays_on_one_row():
    made = table(parts=[Part("a", "Flux", [], Room(0, 0, 0), outcome=FAILED, detail="a | b\nc")])
    assert made.has_failure
    assert str(made).endswith("| FAILED: a \\| b c |")
