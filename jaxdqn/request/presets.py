"""The configs that ship with jaxdqn."""

from pathlib import Path


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has the presets inside the package, and a checkout has them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def describe(preset: Path) -> str:
    """Returns a preset's description, which is the comment on its first line."""
    return preset.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
