/* A stand-in for libnvidia-ml.so.1. All that it reports is simulated.
 *
 * STANDIN_GPUS     a kind for each GPU of the node, such as "h100,a100"; the kinds are in KINDS
 * STANDIN_CGROUP   the digits of the GPUs that can be seen, such as "23"; all if unset
 * STANDIN_WORK     a file whose first letter says what the GPUs do now: c(ompute), the default, or m(emory)
 * STANDIN_HASTE    if set, no call blocks
 * STANDIN_INIT     the error code with which to refuse to start
 *
 * Built with -DOLD_DRIVER, it lacks the newer functions.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, LOST = 15, UNKNOWN = 999 };
/* DROPS, HANGS and CRASHES are H100s until their fourth sample; FLAKY fails on every other power reading. */
enum { H100, A100, MIG, DROPS, HANGS, CRASHES, FLAKY, FORBIDDEN, JETSON };
static const char *KINDS[] = {"h100", "a100", "mig", "drops", "hangs", "crashes", "flaky", "forbidden", "jetson", NULL};
#define MIB (1024ULL * 1024)
#define WATTS(device) (300 + 10 * (device)->number)

typedef struct { int kind, number, sweeps, slices, instance; } Device; /* only a MIG instance has slices */
static Device cards[16], instances[16][2];
static unsigned count;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

#define ALIVE(device) if ((device)->kind == DROPS && (device)->sweeps > 3) return LOST
#define ANSWER(device, out, value) { ALIVE(device); *(out) = (value); return OK; }

int nvmlInitWithFlags(unsigned flags) {
    if (getenv("STANDIN_INIT")) return atoi(getenv("STANDIN_INIT"));
    char *kinds = strdup(getenv("STANDIN_GPUS")), *cgroup = getenv("STANDIN_CGROUP");
    int number = count = 0;
    for (char *name = strtok(kinds, ","); name; name = strtok(NULL, ","), number++) {
        if (cgroup && !strchr(cgroup, '0' + number)) continue;
        int kind = 0;
        while (KINDS[kind] && strcmp(KINDS[kind], name)) kind++;
        instances[count][0] = (Device){kind, number, 0, 4, 1};
        instances[count][1] = (Device){kind, number, 0, 3, 2};
        cards[count++] = (Device){kind, number};
    }
    free(kinds);
    return OK;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "simulated"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    if (index >= count) return INVALID;
    *out = &cards[index];
    return cards[index].kind == FORBIDDEN ? NO_PERMISSION : OK;
}

int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "Simulated %s", device->kind == A100 ? "A100" : "H100");
    return OK;
}

int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s-%x%x00aaaa-0000-0000-0000-000000000000", device->slices ? "MIG" : "GPU", device->number,
             device->instance);
    return OK;
}

typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
int nvmlDeviceGetPciInfo_v3(Device *device, Pci *out) {
    sprintf(out->bus_id, "0000FFFF:%02X:00.0", 0x1A + device->number); /* a domain that no real node has */
    return OK;
}

int nvmlDeviceGetMinorNumber(Device *device, unsigned *out) ANSWER(device, out, device->number)
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *out) ANSWER(device, out, 700000)
int nvmlDeviceGetClockInfo(Device *device, int clock, unsigned *out) ANSWER(device, out, clock == 1 ? 1980 : 2619)
int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *out) ANSWER(device, out, 60)
int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, uint64_t *out) ANSWER(device, out, 0x2)

/* The collector asks for this first, so it counts the sweeps. */
int nvmlDeviceGetTotalEnergyConsumption(Device *device, uint64_t *out) {
    if (++device->sweeps > 3) {
        while (device->kind == HANGS) sleep(100);
        if (device->kind == CRASHES) raise(SIGKILL); /* as abrupt as SIGSEGV, without a core file */
    }
#ifdef OLD_DRIVER
    return NOT_SUPPORTED;
#endif
    ANSWER(device, out, (uint64_t)(1000 * WATTS(device) * now()))
}

int nvmlDeviceGetPowerUsage(Device *device, unsigned *out) {
    if (device->kind == FLAKY && device->sweeps % 2 == 0) return UNKNOWN;
    ANSWER(device, out, 1000 * WATTS(device))
}

int nvmlDeviceGetUtilizationRates(Device *device, unsigned *out) {
    if (device->kind == MIG || device->kind == JETSON) return NOT_SUPPORTED;
    out[1] = 40;
    ANSWER(device, out, 90)
}

int nvmlDeviceGetPcieThroughput(Device *device, int way, unsigned *out) {
    if (!getenv("STANDIN_HASTE")) usleep(20000); /* as the real one does */
    ANSWER(device, out, way == 0 ? 100 : 200)
}

int nvmlDeviceGetMemoryInfo(Device *device, uint64_t *out) {
    if (device->kind == MIG && !device->slices) return NO_PERMISSION;
    out[2] = 30500 * MIB; /* with the reserved part */
    ANSWER(device, out, 81920 * MIB)
}

#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(Device *device, uint64_t *out) ANSWER(device, out, 0x100)
int nvmlDeviceGetTemperatureV(Device *device, int *out) ANSWER(device, out + 2, 61)

typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory *out) {
    if (device->kind == MIG && !device->slices) return NO_PERMISSION;
    out->used = (device->slices ? 1000 * device->slices : 30000) * MIB;
    ANSWER(device, &out->total, (device->slices ? 40960 : 81920) * MIB)
}

typedef struct { unsigned id, scope; int64_t time, latency; unsigned type, code; uint64_t value; } Field;
int nvmlDeviceGetFieldValues(Device *device, int fields, Field *out) {
    ALIVE(device);
    for (Field *field = out; field < out + fields; field++) {
        int is_link = (field->id == 138 || field->id == 139) && device->kind != MIG;
        int links = field->scope == 0xFFFFFFFF ? 10 : 1;
        field->code = is_link || field->id == 82 ? OK : NOT_SUPPORTED;
        field->type = is_link ? 3 : 1;
        field->value = is_link ? (uint64_t)(now() * links * (field->id == 138 ? 1e5 : 1e7)) : 70;
    }
    return OK;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending)
    ANSWER(device, current, device->kind == MIG)
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *out) ANSWER(device, out, 7)
int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *out) ANSWER(device, out, device->instance)
int nvmlDeviceGetAttributes_v2(Device *device, unsigned *out) ANSWER(device, out + 6, device->slices)

/* Slot 1 is empty, and slots 2 and 3 are two compute instances in one GPU instance. */
int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned slot, Device **out) {
    if (slot == 1 || slot > 3) return NOT_FOUND;
    ANSWER(device, out, &instances[device - cards][slot > 0])
}

typedef struct { double time; int instance; } Snapshot;
typedef struct { unsigned id, code; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; Snapshot *older, *newer; Metric metrics[]; } Request;

int nvmlGpmQueryDeviceSupport(Device *device, unsigned *out) ANSWER(device, out + 1, device->kind != A100)
int nvmlGpmSampleAlloc(Snapshot **out) { *out = calloc(1, sizeof(Snapshot)); return OK; }
int nvmlGpmMigSampleGet(Device *device, unsigned instance, Snapshot *out)
    ANSWER(device, out, ((Snapshot){now(), instance}))

int nvmlGpmSampleGet(Device *device, Snapshot *out) {
    return device->kind == MIG ? NOT_SUPPORTED : nvmlGpmMigSampleGet(device, 0, out);
}

static int is_copying(void) {
    FILE *file = getenv("STANDIN_WORK") ? fopen(getenv("STANDIN_WORK"), "r") : NULL;
    if (!file) return 0;
    int letter = fgetc(file);
    fclose(file);
    return letter == 'm';
}

int nvmlGpmMetricsGet(Request *request) {
    if (request->version != 1 || request->newer->time - request->older->time <= 0.1) return INVALID;
    int copying = is_copying();
    double values[64] = {[1] = 91, [2] = 84, [3] = 35, [5] = copying ? 0 : 70, [10] = copying ? 77 : 14, [11] = 1,
                         [4] = 9, [12] = 7, [20] = 3, [21] = 4, [60] = 6, [61] = 5};
    for (Metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->code = metric->id == 13 ? NOT_SUPPORTED : OK;
        metric->value = request->newer->instance == 2 ? 0 : values[metric->id % 64]; /* the smaller one is idle */
    }
    return OK;
}
#endif
