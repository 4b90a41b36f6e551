import numpy as np
import pytest

from antiexplore.envs.lookup import create_env_factory, restore_env_factory
from antiexplore.utils.frame_store import Image


@pytest.mark.parametrize(
    ("package", "name", "image"),
    [
        pytest.param(
            "ale_py", "ALE/Pong-v5", Image((4, 84, 84), 255, is_frame_stack=True), marks=pytest.mark.slow
        ),
        ("minatar", "MinAtar/Breakout-v1", Image((10, 10, 4), 1)),
        ("minigrid", "MiniGrid-Empty-5x5-v0", Image((7, 7, 3), 10)),
    ],
)
def test_game_is_created_by_id_and_restored_from_its_description(package, name, image):
    pytest.importorskip(package)
    factory, observations = create_env_factory(name), []
    assert factory.step_limit >= 27_000
    for candidate in (factory, restore_env_factory(factory.describe())):
        with candidate.make() as env:
            assert env.image == image
            observations.append([env.reset(seed=3)[0], *(env.step(step % 3)[0] for step in range(5))])
    np.testing.assert_array_equal(*observations)
    assert observations[0][0].dtype == np.uint8


def test_freeway_timer_truncates():
    pytest.importorskip("minatar")
    env = create_env_factory("MinAtar/Freeway-v1").make()
    env.reset(seed=0)
    env.unwrapped.game.env.terminate_timer = 1
    assert [env.step(0)[2:4] for _ in range(2)] == [(False, False), (False, True)]
