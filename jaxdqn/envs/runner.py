"""Runner: jump over the blocks. A gymnax-style game with 80×80 grey frames drawn on the device.

Lengths are in pixels and times in frames. Heights are measured up from the ground.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

SIZE, GROUND = 80, 68
PLAYER_X, PLAYER_WIDTH, PLAYER_HEIGHT = 8, 6, 10
JUMP_SPEED = 6  # falls by 1 a frame, so a jump lasts 13 frames and is 15 or more high for the middle 8
WIDTHS, HEIGHTS = (4, 10), (6, 14)
GAPS = (16, 30)  # frames between one block's front and the next one's


@struct.dataclass
class RunnerState(environment.EnvState):
    height: jax.Array  # [] the height of the player's feet
    rise: jax.Array  # [] the player's upward speed
    blocks: jax.Array  # [3, 3] left edge, width and height of each block, nearest first


@struct.dataclass
class RunnerParams(environment.EnvParams):
    max_steps_in_episode: int = 2000
    start_speed: float = 3.0
    acceleration: float = 0.0015
    max_speed: float = 6.0


def speed(state: RunnerState, params: RunnerParams) -> jax.Array:
    return jnp.minimum(params.start_speed + params.acceleration * state.time, params.max_speed)


def scripted_action(state: RunnerState, params: RunnerParams) -> jax.Array:
    """Jumps three frames before the next block would hit, which survives every course at speeds from 3 to 6."""
    distance = state.blocks[:, 0] - (PLAYER_X + PLAYER_WIDTH)
    return jnp.any((distance >= 0) & (distance < 3.5 * speed(state, params))).astype(jnp.int32)


def _block(draw: jax.Array, after: Any, pace: Any) -> jax.Array:
    """Returns the block [3] that follows the block whose left edge is at `after`. `draw` [3] is uniform noise."""
    width, height = (
        jnp.floor(low + u * (high - low + 1)) for u, (low, high) in ((draw[1], WIDTHS), (draw[2], HEIGHTS))
    )
    return jnp.stack([after + pace * (GAPS[0] + draw[0] * (GAPS[1] - GAPS[0])), width, height])


class Runner(environment.Environment):
    """Action 0 does nothing and action 1 jumps. Every frame is worth 1, and touching a block ends the episode."""

    @property
    def default_params(self) -> RunnerParams:
        return RunnerParams()

    def reset_env(self, key: jax.Array, params: RunnerParams) -> tuple[jax.Array, RunnerState]:
        blocks: list[jax.Array] = []
        for draw in jax.random.uniform(key, (3, 3)):
            blocks.append(_block(draw, blocks[-1][0] if blocks else PLAYER_X + PLAYER_WIDTH, params.start_speed))
        state = RunnerState(time=0, height=jnp.int32(0), rise=jnp.int32(0), blocks=jnp.stack(blocks))
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: RunnerState, action: Any, params: RunnerParams) -> tuple[Any, ...]:
        rise = jnp.where(state.height == 0, JUMP_SPEED * (action == 1), state.rise)
        height, pace = jnp.maximum(state.height + rise, 0), speed(state, params)
        blocks = state.blocks - pace * jnp.array([1, 0, 0])
        shifted = jnp.concatenate([blocks[1:], _block(jax.random.uniform(key, (3,)), blocks[-1, 0], pace)[None]])
        blocks = jnp.where(blocks[0, 0] + blocks[0, 1] < 0, shifted, blocks)
        left, width, top = blocks.T
        hit = jnp.any((left < PLAYER_X + PLAYER_WIDTH) & (left + width > PLAYER_X) & (height < top))
        state = RunnerState(time=state.time + 1, height=height, rise=rise - 1, blocks=blocks)
        return self.get_obs(state), state, jnp.float32(1), hit, {}

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> jax.Array:
        """Draws the frame, [80, 80, 1] uint8."""
        x, y = jnp.arange(SIZE) + 0.5, (GROUND - 1 - jnp.arange(SIZE, dtype=jnp.int8))[:, None]
        left, width, top = state.blocks.T[:, :, None]
        skyline = jnp.max(jnp.where((x > left) & (x < left + width), top, 0), axis=0).astype(jnp.int8)
        in_column = (x > PLAYER_X) & (x < PLAYER_X + PLAYER_WIDTH)
        player = in_column & (y >= state.height) & (y < state.height + PLAYER_HEIGHT)
        scenery = jnp.where(y < 0, jnp.uint8(64), jnp.uint8(160) * (y < skyline))
        return jnp.where(player, jnp.uint8(255), scenery)[:, :, None]

    @property
    def num_actions(self) -> int:
        return 2

    def action_space(self, params: Any = None) -> spaces.Discrete:
        return spaces.Discrete(2)

    def observation_space(self, params: Any = None) -> spaces.Box:
        return spaces.Box(0, 255, (SIZE, SIZE, 1), jnp.uint8)
