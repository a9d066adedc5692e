"""A stand-in for `dcgmi dmon`. All that it prints is simulated.

It sees the whole node, and numbers the GPUs of STANDIN_GPUS backwards, so that only a join by UUID comes out right.
STANDIN_DCGMI picks a fault: down, not_root, quits (after four sweeps), or the ids of fields that it lacks,
any of which fails a whole request. Each run adds a line to STANDIN_CALLS.
"""

import itertools
import os
import sys
import time

options = dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True))
fields, fault = options["-e"].split(","), os.environ.get("STANDIN_DCGMI", "")
gpus = len(os.environ["STANDIN_GPUS"].split(","))
entities = [int(entity) for entity in options["-i"].split(",")] if "-i" in options else range(gpus)

if calls := os.environ.get("STANDIN_CALLS"):
    os.write(os.open(calls, os.O_WRONLY | os.O_CREAT | os.O_APPEND), b"dcgmi\n")
if fault == "down":
    sys.exit("Error: unable to establish a connection to the specified host: localhost")
if (fault == "not_root" and fields != ["54"]) or set(fault.split(",")) & set(fields):
    print("Error setting watches. Result:", "-29" if fault == "not_root" else "-6: Feature not supported")
    sys.exit(1)


def cell(field, gpu, sweep):
    if field == "54":
        return f"GPU-{gpu:x}000aaaa-0000-0000-0000-000000000000"[:35] + "..."
    values = {"1001": "0.900", "1002": "0.800", "1005": f"0.{60 + gpu}0", "1006": "0.200", "1008": "N/A", "1016": "0.3"}
    return "0.000" if sweep == 0 else values.get(field, "0.010" if int(field) < 1009 else field + "000")


for sweep in range(int(options["-c"])) if "-c" in options else itertools.count():
    if sweep == 4 and fault == "quits":
        break
    if sweep % 3 == 0:
        print("#Entity   " + "".join(f"{field:<13}" for field in fields), "ID", sep="\n")
    for entity in entities:
        print(f"GPU {entity:<6}" + "".join(f"{cell(field, gpus - 1 - entity, sweep):<12} " for field in fields))
        print(f"GPU-I {entity:<4}" + "".join(f"{cell(field, gpus - 1 - entity, 0):<12} " for field in fields))
    sys.stdout.flush()
    if "-c" not in options:
        time.sleep(int(options["-d"]) / 1000)
