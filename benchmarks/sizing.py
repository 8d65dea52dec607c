"""`python -m benchmarks.sizing`: prints how many runs of each preset fit on a GPU, by the memory estimate."""

from jaxdqn.request.presets import presets
from jaxdqn.request.request import make_request
from jaxdqn.runtime.footprint import run_bytes
from jaxdqn.runtime.memory import USABLE
from jaxdqn.runtime.program import Program

if __name__ == "__main__":
    print("| preset | MB a run | 16 GB | 24 GB | 80 GB |\n| --- | ---: | ---: | ---: | ---: |")
    for name in presets():
        needed = run_bytes(Program(make_request(name, {}).base.resolve()), "gpu")
        counts = " | ".join(f"{int(USABLE * gigabytes * 1e9 // needed):,}" for gigabytes in (16, 24, 80))
        print(f"| `{name}` | {needed / 1e6:,.1f} | {counts} |")
