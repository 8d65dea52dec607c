"""Everything around the pure loop: configs, sweeps, devices, the run directory and results."""
