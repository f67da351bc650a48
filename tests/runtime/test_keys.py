import pytest

from comfyui_kiln.backends import source
from comfyui_kiln.contract.sizes import sizes_fit
from comfyui_kiln.runtime.planning import keys


def request(*shapes, **changes):
    return {
        "region": "Block",
        "device": "cpu",
        "skeleton": {"class": ["comfy.x", "Block"], "attributes": {"heads": ["int", 8]}},
        "call": ["tuple"],
        "inputs": [(list(shape), "float32") for shape in shapes or [(2, 256, 320)]],
        "weights": [([320, 320], "float32")],
        "options": {},
        "opaque_attention": False,
        **changes,
    }


def key(of, pattern=None, **parts):
    pattern = pattern or [shape for shape, _ in of["inputs"]]
    return keys.with_sizes({**keys.family_parts(of), "backend": "inductor", **parts}, pattern)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"skeleton": {"class": ["comfy.x", "Other"], "attributes": {"heads": ["int", 8]}}}, {"configuration"}),
        # An attribute is a guard, if the trace reads it.
        ({"skeleton": {"class": ["comfy.x", "Block"], "attributes": {"heads": ["int", 5]}}}, set()),
        ({"weights": [([320, 320], "float16")]}, {"weights", "weight types"}),
        ({"inputs": [([2, 256, 320], "bfloat16")]}, {"input types"}),
        ({"inputs": [([2, 128, 320], "float32")]}, {"sizes"}),
        ({"call": ["tuple", ["float", 0.5]]}, {"arguments"}),
        ({"opaque_attention": True}, {"attention"}),
        ({"options": {"sigmas": ["opaque"]}}, set()),
        ({"device": "cuda:0"}, set()),
        ({"device": "cuda:1"}, {"device number"}),
    ],
)
def test_what_changes_the_key_and_what_does_not(changes, parts):
    assert key(request(**changes)).differences(key(request())).keys() == parts


@pytest.mark.parametrize(
    ("mode", "shape", "earlier", "expected"),
    [
        ("auto", (2, 77, 768), [], [2, 77, 768]),
        ("auto", (2, 154, 768), [[2, 77, 768]], [2, None, 768]),
        ("auto", (2, 320, 64, 80), [[2, 320, 64, 64]], [2, 320, None, None]),
        ("auto", (4, 77, 768), [[2, None, 768]], [None, None, 768]),
        ("auto", (1, 77, 768), [[None, 77, 768]], [1, 77, 768]),
        ("auto", (77, 768), [], [None, 768]),
        ("static", (77, 768), [], [77, 768]),
        ("static", (2, 154, 768), [[2, 77, 768]], [2, 154, 768]),
        ("dynamic", (1, 154, 768), [], [1, None, None]),
        ("dynamic", (2, 1, 768), [], [None, 1, None]),
    ],
)
def test_which_sizes_may_vary(mode, shape, earlier, expected):
    assert keys.choose_pattern(mode, request(shape), [[pattern] for pattern in earlier]) == [expected]


def test_of_the_sizes_that_vary_only_the_batch_may_be_one():
    assert keys.admits([[None, 8]], [[3, 8]])
    assert keys.admits([[None, 8]], [[1, 8]])
    assert not keys.admits([[2, None]], [[2, 1]])
    assert not keys.admits([[None, 8]], [[3, 9]])


def test_a_rebuild_is_explained_by_the_nearest_key():
    before, now = request((2, 256, 320), (2, 77, 768)), request((2, 256, 320), (2, 154, 768))
    far = key(request((4, 1024, 320), (4, 77, 768)))
    names = ["x", "context"]
    assert keys.explain_rebuild(key(now), now, names, [far, key(before)]) == "text length 77 → 154"
    assert keys.explain_rebuild(key(now, flags="-O3"), now, names, [key(now)]) == "flags none → -O3"
    assert keys.explain_rebuild(key(now), now, names, []) == ""


def test_size_conditions():
    same_batch = ["Equality", ["size", 0, 0], ["size", 1, 0]]
    even = ["Equality", ["Mod", ["Add", ["size", 0, 1], 2], 2], 0]
    assert sizes_fit([same_batch, even], [[2, 6], [2]])
    assert not sizes_fit([same_batch, even], [[2, 6], [3]])
    assert not sizes_fit([same_batch, even], [[2, 7], [2]])


@pytest.mark.parametrize(
    ("file", "addition", "changed"),
    [
        ("backends/inductor/build.py", "LIMIT = 1", {"inductor"}),
        ("backends/inductor/build.py", 'TEXT = "# no comment"', {"inductor"}),
        ("backends/inductor/cpu/kernels/tile.h", "int limit;", {"inductor"}),
        ("backends/ops/int8.py", "LIMIT = 1", {"inductor", "iree"}),
        ("worker/precision.py", "LIMIT = 1", {"inductor", "iree"}),
        ("contract/values.py", "LIMIT = 1", {"inductor", "iree"}),
        ("backends/inductor/build.py", '\n# Why.\n"""More of\nthe same."""', set()),
        ("backends/inductor/toolchain.py", 'HINT = "pip install another"', set()),
        ("backends/inductor/cpu/kernels/tile.h", "// Why.\n/* More of\nthe same. */", set()),
    ],
)
def test_the_code_that_shapes_artifacts_is_in_the_key_and_comments_are_not(monkeypatch, file, addition, changed):
    def digests():
        return {name: source.source_digest.__wrapped__(name) for name in ("inductor", "iree")}

    before = digests()
    monkeypatch.setitem(source._sources(), file, source._sources()[file] + addition + "\n")
    assert {name for name, digest in digests().items() if digest != before[name]} == changed


@pytest.mark.parametrize(("batch", "other"), [(2, 1), (1, 2)])
def test_another_batch_reaches_the_size_that_an_upsample_is_given(batch, other):
    def upsample(batch):
        rulers = [([length], "uint8") for length in (batch, 320, 2, 1)]
        return request(inputs=[([batch, 320, 8, 8], "float32"), *rulers])

    assert keys.at_other_batches(upsample(batch)) == [upsample(other)]
