"""The convolutional image encoder."""

import pytest
import torch

from antiexplore.nets import ImageEncoder, Runs
from antiexplore.utils.frame_store import Image


@pytest.mark.parametrize("shape", [(2, 2), (10, 10, 4), (20, 24, 3), (4, 36, 40)])
def test_population_encoder_matches_single_run_encoders(shape):
    image = Image(shape)
    pixels = torch.randint(
        256, (2, 3, image.size), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    actual, *expected = (
        ImageEncoder(Runs(seeds, precision=torch.float64), image, 5)(pixels[seeds])
        for seeds in ([0, 1], [0], [1])
    )
    assert actual.shape == (2, 3, 5)
    torch.testing.assert_close(actual, torch.cat(expected))
