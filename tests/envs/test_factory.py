import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.envs.factory import EnvError, FlatEnv, wrap_env_errors
from antiexplore.policy.observation_spec import ObservationSpec
from antiexplore.utils.errors import UserError
from antiexplore.utils.frame_store import Image

boxes = st.lists(st.integers(1, 3), max_size=2).map(lambda shape: spaces.Box(-1, 1, tuple(shape)))
nested_spaces = st.recursive(
    boxes,
    lambda inner: (
        st.dictionaries(st.text(max_size=3), inner, min_size=1, max_size=3).map(
            lambda parts: spaces.Dict(list(parts.items()))
        )
        | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
    ),
    max_leaves=6,
)


@given(nested_spaces)
def test_stored_layout_flattens_like_gymnasium(space):
    space.seed(0)
    layout = ObservationSpec.from_json(ObservationSpec.from_space(space).to_json())
    observation = space.sample()
    flat = layout.flatten(observation)
    assert np.array_equal(flat, gymnasium.spaces.flatten(space, observation))
    assert np.array_equal(layout.flatten(flat), flat)


@given(nested_spaces)
def test_flatten_inverts_unflatten(space):
    layout = ObservationSpec.from_space(space)
    batch = np.arange(5.0 * layout.size).reshape(5, -1)
    assert np.array_equal(layout.flatten(layout.unflatten(batch)), batch)


CAMERA = spaces.Box(0, 255, (20, 20, 3), np.uint8)


@pytest.mark.parametrize(
    ("observations", "actions", "cause"),
    [
        (spaces.Box(0, 1, (20, 20, 3)), spaces.Discrete(2), "Make them uint8"),
        (spaces.Dict(eye=CAMERA, speed=spaces.Box(0, 1)), spaces.Discrete(2), "an image and other values"),
        (spaces.Text(5), spaces.Discrete(2), "observes Text"),
        (CAMERA, spaces.MultiDiscrete([2, 2]), "one Discrete"),
        (CAMERA, spaces.Discrete(10**6), "at most 1,000"),
    ],
)
def test_unsupported_space_error_names_the_cause(observations, actions, cause):
    env = gymnasium.Env()
    env.observation_space, env.action_space = observations, actions
    with pytest.raises(UserError, match=cause):
        FlatEnv(env, "Odd-v0", 10)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((84, 84), (1, 84, 84, 1)),
        ((4, 84, 84), (4, 84, 84, 1)),
        ((3, 48, 64), (3, 48, 64, 1)),
        ((210, 160, 3), (1, 210, 160, 3)),
        ((7, 7, 20), (1, 7, 7, 20)),
        ((10, 10, 10), (1, 10, 10, 10)),
        ((2, 9, 9, 3), (2, 9, 9, 3)),
    ],
)
def test_image_shape_determines_its_axes(shape, axes):
    assert Image(shape).axes == axes


def test_exception_in_env_code_is_reported_with_its_location():
    with (
        pytest.raises(EnvError, match=r"Robot-v0 failed in test_factory.py, line \d+: KeyError"),
        wrap_env_errors("Robot-v0"),
    ):
        raise KeyError("joint")
