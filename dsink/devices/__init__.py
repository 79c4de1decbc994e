"""Where arrays live: NumPy on the host, or CuPy on a GPU."""

from dsink.devices.base import CPU, Array, Device
from dsink.devices.gpu import CudaDevice, Gpu, NoGpuError, cards_for, visible_cards
from dsink.devices.memory import require_memory

__all__ = ["CPU", "Array", "CudaDevice", "Device", "Gpu", "NoGpuError", "cards_for", "require_memory", "visible_cards"]
