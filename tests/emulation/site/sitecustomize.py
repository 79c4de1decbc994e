import os

if os.environ.get("DSINK_TEST_CARDS"):
    from dsink.devices import gpu
    from tests.emulation.machine import machine_of

    given = os.environ["DSINK_TEST_CARDS"]
    states = ["sound"] * int(given) if given.isdigit() else given.split(",")
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        states = [states[int(index)] for index in visible.split(",")]
    machine = machine_of(states)
    gpu.load_cupy = lambda: machine.cupy
