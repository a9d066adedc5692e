"""A stand-in for `tegrastats --interval MS`, on a simulated Orin Nano."""

import sys
import time

while True:
    time.sleep(int(sys.argv[2]) / 1000)
    print(
        time.strftime("%m-%d-%Y %H:%M:%S"),
        "RAM 3000/7620MB (lfb 9x4MB) SWAP 0/3810MB (cached 0MB) CPU [9%@729,off] EMC_FREQ 20%@2133 GR3D_FREQ 75%@[624]",
        "cpu@50C gpu@48.5C VDD_IN 8000mW/7000mW VDD_CPU_GPU_CV 3000mW/2000mW VDD_SOC 1500mW/1400mW",
        flush=True,
    )
