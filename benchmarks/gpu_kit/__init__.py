"""The kit that checks the GPU path on a machine with no network.

docs/gpus-and-parallelism.md says how to use it, and `plan` lists the stages and their budgets.
`build` and `rehearse` run where there is a network. `runner` and `install` run on the GPU machine's
own Python, so they need only the standard library. `stage` runs in the venv that `install` makes.

The kit holds the built CPU kernels and the locked wheels, with NIXL trimmed of RDMA. It takes about
36 MiB with the source, and the build fails at 60. Changes to Python need no new kit. It installs
into build/gpu-kit, and leaves the machine's own packages alone. If `python3` is not the Python with
torch, run `/path/to/python .gpu-kit/run FOLDER`. With a kit and no .venv, `make test-gpu` runs the
stages `kernels` and `fleets`, and `make bench-gpu` runs `steps`.

Each run appends to log.txt, which stays under 16 MiB, and replaces summary.json, whose keys are:

- `passed`, `rehearsal`, `warnings`, and `pending` for the stages that have yet to end.
- `stages`, each with `name`, `passed`, `seconds`, `problems` (why it failed), `not_run` (skipped
  tests and kernels, with reasons) and `figures`. A figure has `value` and `unit`, and may have
  `target` and `met`. Missing a speed target does not fail a stage.

The weights are random, so the figures say nothing about quality, expert load or draft acceptance.
`layers` favours torch, whose inputs arrive already sorted, rounded or expanded. `steps` uses fewer
layers below 41 GB of free GPU memory, and `layers` uses fewer experts below 54 GB.

`make rehearse-gpu-kit` builds a kit and runs it at toy sizes with no GPU and no network, on a venv
that has only the expected packages. That shows that the kit installs and runs, and nothing more.
"""
