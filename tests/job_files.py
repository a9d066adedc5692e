"""The same three simulated jobs, written in each form that job records come in."""

import csv
import io
import json
from datetime import UTC, datetime

from helpers import T0, at

DAY = 14 * 86_400  # the 15th, so that dates with slashes are not ambiguous
FIELDS = "JobID JobIDRaw User State Start End ElapsedRaw NodeList AllocTRES Constraints JobName".split()  # noqa: SIM905
JOBS = [
    ("120_3", "123", "u1", "COMPLETED", DAY, DAY + 3600, "n[1,3]", 8, "gpu&hbm80g", "fit, née 2"),
    ("130+1", "131", "u2", "TIMEOUT", DAY + 60, DAY + 960, "n2,x7", 2, "", "b"),
    ("140", "140", "u1", "RUNNING", DAY + 7200, None, "n1", 4, "", "c d"),
]
COMPARED = ("job_id", "job_id_raw", "user", "state", "start", "end", "hosts", "gpus", "hbm_requested_mib", "name")
EXPECTED = [
    ("120_3", "123", "u1", "COMPLETED", at(DAY), at(DAY + 3600), ["n1", "n3"], 8, 81920, "fit, née 2"),
    ("130+1", "131", "u2", "TIMEOUT", at(DAY + 60), at(DAY + 960), ["n2", "x7"], 2, None, "b"),
    ("140", "140", "u1", "RUNNING", at(DAY + 7200), None, ["n1"], 4, None, "c d"),
]


def epoch(seconds):
    return str(T0 + seconds)


def spelled(pattern):
    return lambda seconds: datetime.fromtimestamp(T0 + seconds, UTC).strftime(pattern)


def tres(gpus):
    return f"billing=9,cpu=9,gres/gpu:a100={gpus},gres/gpu={gpus},mem=8G"


def sacct_rows(time=epoch):
    rows = []
    for job, raw, user, state, start, end, nodes, gpus, wants, name in JOBS:
        span = [time(start), "Unknown" if end is None else time(end), str((end or start + 5) - start)]
        rows.append([job, raw, user, state, *span, nodes, tres(gpus), wants, name])
    return rows


def delimited(separator="|", *, time=epoch, header=True, end=""):
    return "".join(separator.join(row) + end + "\n" for row in [FIELDS] * header + sacct_rows(time))


def fixed_width(time=epoch, widths=(12, 12, 9, 10, 26, 26, 10, 15, 60, 19, 12), rows=None):
    def cell(text, width, pad):
        data = text.encode()
        return pad(data if len(data) <= width else data[: width - 1] + b"+", width).decode() + " "

    lines = [FIELDS, ["-" * width for width in widths], *(rows or sacct_rows(time))]
    pads = [bytes.ljust] * 2 + [bytes.rjust] * 9
    return "".join("".join(map(cell, line, widths, pads)) + "\n" for line in lines)


def table(separator=",", *, time=epoch, unit=""):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    times = (f"Start Time{unit}", f"end_time{unit}")
    writer.writerow(["Job ID", "raw job id", "USER_NAME", "Status", *times, "Nodes", "# GPUs", "features", "name"])
    for job, raw, user, state, start, end, *rest in JOBS:
        writer.writerow([job, raw, user, state.lower(), time(start), end and time(end), *rest])
    return text.getvalue()


def _parts(job):
    array, _, task = job.partition("_")
    het, _, offset = job.partition("+")
    return (int(array), int(task)) if task else (0, None), (int(het), int(offset)) if offset else (0, None)


def _wrapped(number):
    return {"set": number is not None, "infinite": False, "number": number or 0}


def sacct_json(release="23.11"):
    optional = _wrapped if release >= "23.02" else lambda number: number
    jobs = []
    for job, raw, user, state, start, end, nodes, gpus, wants, name in JOBS:
        array, het = _parts(job)
        gres = [{"type": "gres", "name": kind, "count": gpus} for kind in ("gpu", "gpu:a100")]
        jobs.append(
            {
                **{"job_id": int(raw), "user": user, "nodes": nodes, "constraints": wants, "name": name},
                "array": {"job_id": array[0], "task_id": optional(array[1])},
                "het": {"job_id": het[0], "job_offset": optional(het[1])},
                "state": {"current": [state] if release >= "23.11" else state},
                "time": {"start": T0 + start, "end": T0 + end if end else 0, "elapsed": (end or start + 5) - start},
                "tres": {"allocated": [{"type": "cpu", "name": None, "count": 9}, *gres]},
                "steps": [{"step": {"name": "batch"}}],
            }
        )
    return json.dumps({"jobs": jobs, "errors": []}, indent=1, ensure_ascii=False) + "\n"


def squeue_json():
    jobs = []
    for job, raw, user, state, start, end, nodes, gpus, wants, name in JOBS:
        array, het = _parts(job)
        numbers = {"array_job_id": array[0], "array_task_id": array[1], "het_job_id": het[0], "het_job_offset": het[1]}
        numbers |= {"start_time": T0 + start, "end_time": T0 + (end or start + 86_400)}
        count = 1 + ("," in nodes)
        jobs.append(
            {
                **{"job_id": int(raw), "user_name": user, "nodes": nodes, "features": wants, "name": name},
                **{key: _wrapped(number) for key, number in numbers.items()},
                "job_state": [state],
                "tres_alloc_str": tres(gpus),
                "gres_detail": [f"gpu:a100:{gpus // count}(IDX:0-{gpus // count - 1})"] * count,
            }
        )
    return json.dumps({"jobs": jobs}, ensure_ascii=False) + "\n"


def scontrol_job(job, start, end, nodes, gpus, *details, raw=None, time=epoch, **facts):
    facts = {"user": "u", "state": "COMPLETED" if end else "RUNNING", "wants": "", "name": "a"} | facts
    array, het = _parts(str(job))
    ids = f"ArrayJobId={array[0]} ArrayTaskId={array[1]} " * bool(array[0])
    ids += f"HetJobId={het[0]} HetJobOffset={het[1]} " * bool(het[0])
    lines = [
        f"JobId={raw or job} {ids}JobName={facts['name']}",
        f"UserId={facts['user']}(1001) GroupId=g(100) MCS_label=N/A",
        "Priority=1 Nice=0 Account=(null) QOS=normal",
        f"JobState={facts['state']} Reason=None Dependency=(null)",
        f"StartTime={time(start)} EndTime={time(end or start + 86_400)} Deadline=N/A",
        "Partition=gpu AllocNode:Sid=login1:77",
        "ReqNodeList=(null) ExcNodeList=(null)",
        f"NodeList={nodes}",
        "ReqTRES=cpu=1,gres/gpu=99",
        f"AllocTRES=cpu=9,gres/gpu={gpus}",
        "Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*",
        *(f"  Nodes={where} CPU_IDs=0-3 Mem=8192 GRES={gres}" for where, gres in details),
        f"Features={facts['wants'] or '(null)'} DelayBoot=00:00:00",
        "Command=/bin/true",
    ]
    return "\n   ".join(lines) + "\n\n"


def scontrol(time=epoch):
    return "".join(
        scontrol_job(job, start, end, nodes, gpus, raw=raw, time=time, user=user, state=state, wants=wants, name=name)
        for job, raw, user, state, start, end, nodes, gpus, wants, name in JOBS
    )


def prolog(time=epoch):
    return "".join(
        f"time={time(DAY + 61)} job=131 node={host} gpu_ids={index}\n" for host, index in (("n2", 3), ("x7", 0))
    )


FORMS = {
    "sacct -P": delimited(),
    "sacct -p": delimited(end="|"),
    **{f"--delimiter={mark!r}": delimited(mark) for mark in (",", ";", "\t", "^|^", "|#", "$", "¤")},
    "fixed width": fixed_width(),
    **{f"sacct --json {release}": sacct_json(release) for release in ("21.08", "23.02", "23.11")},
    "squeue --json": squeue_json(),
    "scontrol": scontrol(),
    "scontrol -o": scontrol().replace("\n   ", " ").replace("\n\n", "\n"),
    **{f"table with {mark!r}": table(mark) for mark in ",;\t"},
    "JSON lines": "".join(json.dumps(row) + "\n" for row in csv.DictReader(io.StringIO(table()))),
}
