// Preloaded, this makes Intel's OpenCL runtime for CPUs pass for a GPU without XMX, so that OpenVINO's GPU plugin uses it.
// It declares the little that it needs of OpenCL, and so builds without the headers.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEVICE_TYPE = 0x1000, DEVICE_VENDOR_ID = 0x1001, OUT_OF_HOST_MEMORY = -6 };
static const uint64_t TYPE_GPU = 1 << 2, TYPE_ALL = 0xFFFFFFFF;

// The plugin's kernels rely on two things that OpenCL leaves undefined, and that this runtime does otherwise than a GPU.
// They square negative numbers with native_powr, and give a block read an address for each lane, of which the first counts.
static const char PRELUDE[] =
    "#define native_powr pow\n"
    "#define intel_sub_group_block_read_us(p) "
    "(p)[(long)(sub_group_broadcast((ulong)(p), 0) - (ulong)(p)) / 2 + get_sub_group_local_id()]\n";

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

int clGetDeviceIDs(void *platform, uint64_t type, uint32_t room, void *devices, uint32_t *count) {
    return REAL(clGetDeviceIDs)(platform, TYPE_ALL, room, devices, count);
}

int clGetDeviceInfo(void *device, uint32_t name, size_t room, void *value, size_t *size) {
    int status = REAL(clGetDeviceInfo)(device, name, room, value, size);
    if (status || !value) return status;
    if (name == DEVICE_TYPE) *(uint64_t *)value = TYPE_GPU;
    if (name == DEVICE_VENDOR_ID) *(uint32_t *)value = 0;  // the plugin would probe an Intel device's hardware
    return status;
}

void *clCreateProgramWithSource(void *context, uint32_t count, const char **parts, const size_t *sizes, int *status) {
    const char *all_parts[count + 1];
    size_t all_sizes[count + 1];  // 0 stands for a part that ends in a null
    for (uint32_t i = 0; i <= count; i++) {
        all_parts[i] = i ? parts[i - 1] : PRELUDE;
        all_sizes[i] = i && sizes ? sizes[i - 1] : 0;
    }
    return REAL(clCreateProgramWithSource)(context, count + 1, all_parts, all_sizes, status);
}

// The runtime's vectoriser would take many minutes over the plugin's kernel for attention.
int clBuildProgram(void *program, uint32_t count, void *devices, const char *options, void *notify, void *data) {
    char *extended;
    if (asprintf(&extended, "%s -cl-opt-disable", options ? options : "") < 0) return OUT_OF_HOST_MEMORY;
    int status = REAL(clBuildProgram)(program, count, devices, extended, notify, data);
    free(extended);
    return status;
}

// The plugin uses a program after it has released it.
int clReleaseProgram(void *program) { return 0; }
