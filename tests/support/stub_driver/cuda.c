// libcuda.so.1, as far as core/utils/gpus.py and UCX need one to count GPUs and to register memory.
// STUB_GPU_BYTES lists each card's memory. Nothing computes, and no byte moves.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_FOUND = 500 };
enum { MEMORY_TYPE_DEVICE = 2, CAPABILITY_MAJOR = 75 };
enum { CONTEXT = 1, MEMORY_TYPE = 2, BUFFER_ID = 7, IS_MANAGED = 8, ORDINAL = 9, HAS_IPC = 10 };

static int context;
static uintptr_t start;
static size_t size;

static long number(const char* variable, long otherwise) {
  return getenv(variable) ? atol(getenv(variable)) : otherwise;
}

// Returns 0 past the last card.
static size_t memory_of(int device) {
  const char* rest = getenv("STUB_GPU_BYTES") ? getenv("STUB_GPU_BYTES") : "80000000000";
  for (; device > 0 && rest; device--) rest = strchr(rest + 1, ' ');
  return rest ? strtoull(rest, NULL, 10) : 0;
}

// The one range of device memory. The real driver maps it with no access rights, and that is how
// UCX finds what was allocated before it was loaded.
void* stub_allocate(size_t size_bytes, int protection) {
  void* memory = mmap(NULL, size_bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  start = (uintptr_t)memory, size = size_bytes;
  return memory;
}

static int is_on_device(uintptr_t address) { return address - start < size; }

int cuDeviceGetCount(int* count) {
  for (*count = 0; memory_of(*count);) ++*count;
  return SUCCESS;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == CAPABILITY_MAJOR ? number("STUB_CAPABILITY_MAJOR", 9) : 0;
  return SUCCESS;
}

int cuDriverGetVersion(int* version) { return *version = number("STUB_VERSION", 13000), SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = memory_of(device), SUCCESS; }
int cuDeviceGetName(char* name, int length, int device) { return strcpy(name, "stub"), SUCCESS; }
int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, device + 1, 16), SUCCESS; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return cuDeviceGetUuid(uuid, device); }
int cuGetErrorString(int error, const char** text) { return *text = "the stub refuses", SUCCESS; }
int cuGetProcAddress_v2(const char* name, void** function) { return *function = NULL, NOT_FOUND; }

int cuCtxGetCurrent(void** current) { return *current = &context, SUCCESS; }
int cuCtxGetDevice(int* device) { return *device = 0, SUCCESS; }
int cuCtxGetFlags(unsigned* flags) { return *flags = 0, SUCCESS; }
int cuCtxGetId(void* which, uint64_t* id) { return *id = 1, SUCCESS; }
int cuDevicePrimaryCtxRetain(void** primary, int device) { return cuCtxGetCurrent(primary); }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = 1, SUCCESS;
}

int cuMemGetAddressRange_v2(uintptr_t* base, size_t* size_bytes, uintptr_t address) {
  if (!is_on_device(address)) return NOT_FOUND;
  if (base) *base = start;
  if (size_bytes) *size_bytes = size;
  return SUCCESS;
}

// Of any other memory, the attributes are zeros.
int cuPointerGetAttributes(unsigned count, int* attributes, void** values, uintptr_t address) {
  int is_ours = is_on_device(address);
  for (unsigned i = 0; i < count; i++) {
    switch (attributes[i]) {
      case CONTEXT: *(void**)values[i] = is_ours ? &context : NULL; break;
      case MEMORY_TYPE: *(int*)values[i] = is_ours ? MEMORY_TYPE_DEVICE : 0; break;
      case BUFFER_ID: *(uint64_t*)values[i] = is_ours; break;
      case HAS_IPC: *(char*)values[i] = is_ours; break;
      case IS_MANAGED: case ORDINAL: *(int*)values[i] = 0; break;
    }
  }
  return SUCCESS;
}

int cuPointerGetAttribute(void* value, int attribute, uintptr_t address) {
  if (!is_on_device(address)) return INVALID_VALUE;
  return cuPointerGetAttributes(1, &attribute, &value, address);
}

// UCX asks this to tell cuMemCreate's memory from cudaMalloc's, which torch's is.
int cuMemRetainAllocationHandle(void) { return INVALID_VALUE; }
int cuMemCreate(void) { return INVALID_VALUE; }
