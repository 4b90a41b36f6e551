import numpy as np
import pytest

from antiexplore.utils import frame_store
from antiexplore.utils.errors import UserError
from antiexplore.utils.frame_store import FrameStore, Image, is_image


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((6, 6), np.uint8, True),
        ((10, 10, 4), bool, True),
        ((3, 64, 64), np.float32, True),
        ((20, 16), np.float32, False),
        ((10, 10), bool, False),
        ((128,), np.uint8, False),
    ],
)
def test_is_image_depends_on_shape_and_type(shape, dtype, expected):
    assert is_image(shape, np.dtype(dtype)) == expected


def test_equal_frames_share_an_index():
    frames = np.array([5, 0, 7, 5], np.uint8).repeat(4).reshape(4, 4)
    store = FrameStore(Image((2, 2)), "The test")
    assert store.add_frames(frames).tolist() == [1, 0, 2, 1]
    assert store.pixels[:, 0].tolist() == [0, 5, 7]


def test_more_frames_than_capacity_raise(monkeypatch):
    monkeypatch.setattr(frame_store, "MAX_FRAMES", 3)
    with pytest.raises(UserError, match="more than the 3 distinct frames"):
        FrameStore(Image((2, 2)), "The test").add_frames(np.arange(12, dtype=np.uint8).reshape(3, 4))
