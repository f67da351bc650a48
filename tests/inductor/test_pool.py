import torch

from comfyui_kiln.backends.inductor.pool import Pool

COUNT = 1 << 16


def test_memory_is_reused_only_once_its_last_view_has_died():
    pool = Pool()
    tensor = pool.empty((COUNT,))
    address, view = tensor.data_ptr(), tensor[5:]
    del tensor
    assert pool.empty((COUNT,)).data_ptr() != address
    del view
    assert pool.empty((COUNT,), torch.bfloat16).data_ptr() == address


def test_live_tensors_never_overlap_and_survive_a_release():
    pool, live = Pool(segment_bytes=16 * COUNT), {}
    for step, size in enumerate(torch.randint(1, 6 * COUNT, (60,)).tolist()):
        live[step % 7] = pool.empty((size,)).fill_(step), step
        if step % 25 == 0:
            pool.release()
        assert all(bool((tensor == value).all()) for tensor, value in live.values())


def test_strides_with_gaps_get_their_whole_extent():
    tensor = Pool().empty_strided((4, COUNT), (2 * COUNT, 1), torch.float16)
    assert tensor.stride() == (2 * COUNT, 1)
    assert tensor.untyped_storage().nbytes() == 7 * COUNT * 2
