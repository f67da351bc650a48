"""Other sizes, batches and prompt lengths."""

import pytest

from support.servers import start_server
from support.twins import render_twins


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """What `auto` builds depends on the sizes seen before, so no other module's tests may share it."""
    with start_server(tmp_path_factory.mktemp("shapes")) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "tokens", "further"),
    [
        ("sd15-two-levels", 154, [{"size": (136, 200), "tokens": 231}, {"size": (72, 64)}]),
        ("flux", 48, [{"size": (96, 208), "tokens": 21}, {"size": 64}]),
    ],
)
@pytest.mark.slow
def test_after_two_sizes_and_two_prompt_lengths_nothing_compiles(fresh, kiln, model, tokens, further):
    def render(**sizes):
        return render_twins(fresh, model, kiln=kiln, steps=1, **sizes).assert_right_and_compiled()

    assert render().compiles > 0
    longer = render(tokens=tokens)
    assert 0 < longer.compiles <= 3
    assert f"→ {tokens}" in longer.report
    if model != "flux":
        assert "rebuilt: text length 77 → 154" in longer.report
    assert render(size=(160, 128)).compiles > 0
    for sizes in further:
        assert render(**sizes).compiles == 0


@pytest.mark.slow
def test_batches_go_dynamic_and_a_batch_of_one_is_never_given_to_them(fresh, kiln):
    def render(**sizes):
        return render_twins(fresh, kiln=kiln, steps=1, **sizes).assert_right_and_compiled()

    render()
    assert render(batch=2).compiles > 0
    assert render(batch=3).compiles == 0
    assert render(cfg=1.0).compiles > 0


@pytest.mark.slow
def test_static_builds_for_each_size_and_dynamic_once(warm_cache, tmp_path):
    with start_server(tmp_path, warm_cache) as server:

        def compiles(shapes, **sizes):
            return (
                render_twins(server, steps=1, options={"shapes": shapes}, **sizes).assert_right_and_compiled().compiles
            )

        assert [compiles("static", tokens=tokens) for tokens in (154, 231)] == [1, 1]
        assert compiles("dynamic") > 0
        assert compiles("dynamic", size=(72, 104), tokens=20, batch=2) == 0
