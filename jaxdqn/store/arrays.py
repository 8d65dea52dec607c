"""Writes named NumPy arrays as an Orbax checkpoint, from one host and without synchronising with the others.

Orbax's `save` has barriers, at which a failed host would leave the others waiting, so its handler is called directly.
"""

import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from jaxdqn.store import migrations

_CHUNK_BYTES = 1 << 20
"""A chunk this small is compressed, or read back and compared, without leaving the processor's cache."""

_CHUNKS_AHEAD = 16
"""How many chunks are being read back at any time."""

_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    # LZ4 takes a fraction of zstd's time, and still shrinks screens and empty replay a hundredfold.
    {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle"}},
]


def _chunk_shape(x: np.ndarray) -> list[int]:
    """A chunk shape of whole trailing axes and a slice of the next, so that each chunk is contiguous in memory."""
    shape, room = [], _CHUNK_BYTES // x.itemsize
    for size in reversed(x.shape):
        pieces = -(-size // room)
        shape.append(-(-size // pieces))  # pieces of equal size, since the last chunk is padded
        room = max(1, room // size)
    return shape[::-1]


def _chunks(x: np.ndarray) -> Iterator[tuple[slice, ...]]:
    def cuts(size: int, step: int) -> list[slice]:
        return [slice(first, min(first + step, size)) for first in range(0, size, step)]

    return itertools.product(*map(cuts, x.shape, _chunk_shape(x)))


@contextmanager
def _safe_path(folder: Path) -> Iterator[Path]:
    """Yields `folder`, or a symlink if its path is unsafe: Orbax globs brackets, and TensorStore splits at `\\`."""
    if re.fullmatch(r"[\w/.+=, -]+", str(folder.resolve()), re.ASCII) and "__lock" not in str(folder.resolve()):
        yield folder.resolve()
        return
    with tempfile.TemporaryDirectory(prefix="jaxdqn-") as scratch:
        link = Path(scratch, "link")
        link.symlink_to(folder.resolve(), target_is_directory=True)
        yield link


def _open_store(folder: Any) -> ts.KvStore:
    return ts.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}).result()


class _EveryHostWrites(ocp.type_handlers.NumpyHandler):
    """Writes NumPy arrays on any host. Orbax's handler assumes that they are replicated, and writes on host 0 only."""

    async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        store, transaction = _open_store(infos[0].parent_dir), ts.Transaction()
        spec = {"driver": "zarr3", "metadata": {"codecs": _CODECS}, "store_data_equal_to_fill_value": True}
        for info, x in zip(infos, values, strict=True):
            options: dict[str, Any] = {"shape": x.shape, "dtype": x.dtype, "transaction": transaction}
            layout = ts.ChunkLayout(chunk_shape=_chunk_shape(x))
            array = await ts.open(spec, kvstore=store / f"{info.name}/", create=True, chunk_layout=layout, **options)
            await array.write(x, can_reference_source_data_indefinitely=True)
        await transaction.commit_async()
        return []


@contextmanager
def reading(folder: Path, names: Sequence[str]) -> Iterator[dict[str, ts.TensorStore]]:
    with ExitStack() as links:
        stores = [_open_store(links.enter_context(_safe_path(path))) for path in migrations.array_stores(folder)]
        if not stores:
            raise FileNotFoundError(f"{folder} has no arrays")
        store = stores[0] if len(stores) == 1 else _merged(stores)
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        opening = {name: ts.open(spec, kvstore=store / f"{name}/", read=True) for name in names}
        yield {name: array.result() for name, array in opening.items()}


def _merged(stores: Sequence[ts.KvStore]) -> ts.KvStore:
    merged = ts.KvStore.open("memory://").result()
    for store in stores:
        for key in store.list().result():
            merged[key] = store[key]
    return merged


def _bits(x: np.ndarray) -> np.ndarray:
    """A view of `x` as integers, in which a NaN equals itself."""
    return x.ravel().view(f"u{min(x.itemsize, 8)}")


def _check_readable(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Compares every stored byte with `arrays`, a few chunks at a time so that replay is not copied again."""
    with reading(folder, list(arrays)) as stored:
        chunks = ((name, index) for name, x in arrays.items() for index in _chunks(x))
        while reads := [(name, at, stored[name][at].read()) for name, at in itertools.islice(chunks, _CHUNKS_AHEAD)]:
            for name, index, read in reads:
                if not np.array_equal(_bits(read.result()), _bits(arrays[name][index])):
                    raise OSError(f"{name} reads back differently")


def write(folder: Path, arrays: Mapping[str, np.ndarray], host: int) -> None:
    """Writes `arrays` to a new folder, and verifies them by reading them back."""
    folder.mkdir(parents=True)
    # No device array is saved, but Orbax warns unless it has a handler for them.
    handlers = (np.ndarray, _EveryHostWrites()), (jax.Array, ocp.type_handlers.ArrayHandler())
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host}),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(*handlers),
    )
    with _safe_path(folder) as plain:
        handler.save(epath.Path(plain), args=ocp.args.PyTreeSave(dict(arrays)))
    _check_readable(folder, arrays)


def read(folder: Path, names: Sequence[str], rows: slice) -> dict[str, np.ndarray]:
    """Reads the slice `rows` of each array's leading axis."""
    with reading(folder, names) as stored:
        reads = {name: array[rows].read() for name, array in stored.items()}
        return {name: array.result() for name, array in reads.items()}
