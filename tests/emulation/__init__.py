"""A stand-in for CuPy, so that dsink's GPU code runs, unchanged, on a machine with no GPU.

    arrays.py       device arrays that refuse to mix with host arrays, or with another card's
    signatures.py   every call is bound to the signature of the same name in the real CuPy, if that is installed
    kernels.py      RawModule, which compiles the .cu source with g++ and shim.h
    cublas.py       cuBLAS's matrix product, with TF32
    streams.py      streams and events. A copy that was queued lands only once the host has waited for it
    machine.py      cards with limits and a finite memory, and the `cupy` namespace
    site/           on PYTHONPATH, gives a subprocess the cards of DSINK_TEST_CARDS that CUDA_VISIBLE_DEVICES names

It shows that the logic is right. It says nothing of speed, nor of how a driver behaves.
"""
