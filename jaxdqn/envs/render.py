"""Pictures of observations, for `jaxdqn play`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jaxdqn.errors import InputError
from jaxdqn.spec import Leaf, Spec

_INK, _BODY, _ARM = "#222222", "#0072b2", "#e69f00"
_PALETTE = np.array(
    [
        (16, 16, 24),
        (86, 180, 233),
        (240, 228, 66),
        (120, 120, 140),
        (213, 94, 0),
        (0, 158, 115),
        (230, 159, 0),
    ]
    + [(204, 121, 167), (0, 114, 178), (255, 255, 255), (160, 220, 120)],
    np.uint8,
)


def _cartpole(draw: ImageDraw.ImageDraw, obs: np.ndarray) -> None:
    x = 160 + 62 * obs[0]
    draw.line([(0, 170), (320, 170)], _INK)
    draw.rectangle([x - 20, 160, x + 20, 180], _BODY)
    draw.line([(x, 162), (x + 90 * math.sin(obs[2]), 162 - 90 * math.cos(obs[2]))], _ARM, 6)


def _mountaincar(draw: ImageDraw.ImageDraw, obs: np.ndarray) -> None:
    def point(position: float) -> tuple[float, float]:
        return 10 + (position + 1.2) / 1.8 * 300, 135 - 80 * math.sin(3 * position)

    draw.line([point(position) for position in np.linspace(-1.2, 0.6, 60)], _INK, 2)
    (x, y), (goal_x, goal_y) = point(obs[0]), point(0.5)
    draw.line([(goal_x, goal_y), (goal_x, goal_y - 30)], _ARM, 4)
    draw.circle((x, y - 9), 9, _BODY)


def _acrobot(draw: ImageDraw.ImageDraw, obs: np.ndarray) -> None:
    draw.line([(0, 65), (320, 65)], _INK)
    x, y, angle = 160.0, 120.0, 0.0
    for cosine, sine, colour in ((obs[0], obs[1], _BODY), (obs[2], obs[3], _ARM)):
        angle += math.atan2(sine, cosine)
        start, x, y = (x, y), x + 55 * math.sin(angle), y + 55 * math.cos(angle)
        draw.line([start, (x, y)], colour, 8)


_SCENES = {"CartPole-v": _cartpole, "MountainCar-v": _mountaincar, "Acrobot-v": _acrobot}


def picture(frame: Any) -> Image.Image:
    """Makes an image from [H, W] or [H, W, C] pixels, in bytes or from 0 to 1. A small image is enlarged."""
    pixels = np.atleast_3d(frame)[..., :3]
    is_fraction = pixels.dtype.kind in "fb" and pixels.max() <= 1
    pixels = np.broadcast_to(pixels * 255.0 if is_fraction else pixels, (*pixels.shape[:2], 3)).astype(np.uint8)
    zoom = max(1, 256 // max(pixels.shape[:2]))
    return Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))


def _grid(obs: np.ndarray, leaf: Leaf) -> Image.Image:
    obs = np.atleast_3d(obs)
    if leaf.categories:  # one colour for each value of the first channel
        return picture(_PALETTE[(obs[..., 0].astype(int) - leaf.start) % len(_PALETTE)])
    if obs.dtype == np.uint8 and (leaf.trailing or obs.shape[-1]) in (1, 3):
        return picture(obs if obs.shape[-1] == 3 else obs[..., -(leaf.trailing or 1) :])
    # One colour for each channel, later ones on top.
    return picture(_PALETTE[np.max((obs > 0) * (np.arange(obs.shape[-1]) % 10 + 1), axis=-1)])


def renderer(env_id: str, spec: Spec) -> Callable[[list[np.ndarray]], Image.Image]:
    """Returns a function that draws the newest frame of one observation, given its leaves."""
    scene = next((scene for name, scene in _SCENES.items() if name in env_id), None)
    index = 0 if scene else next((i for i, leaf in enumerate(spec.leaves) if len(leaf.shape) in (2, 3)), None)
    if index is None:
        raise InputError(f"{env_id} cannot be drawn: it renders no pictures, and its observations are not grids.")

    def render(leaves: list[np.ndarray]) -> Image.Image:
        frame = leaves[index][..., -spec.frame_leaves[index].shape[-1] :]
        if scene is None:
            return _grid(frame, spec.leaves[index])
        image = Image.new("RGB", (320, 240), "white")
        scene(ImageDraw.Draw(image), frame)
        return image

    return render
