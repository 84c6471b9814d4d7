/* From a payload (see cpu.py) to the kernel in it. Each is loaded once, and stays for the life of the process. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ffi_support.h"
#include "kernel_abi.h"

enum { PAYLOAD_VERSION = 1, BUCKETS = 4096, SPELLED_BITS = 128 };

/* The body follows: what the library needs of the machine, as words with spaces between, then the library. */
typedef struct {
  char magic[8];
  uint32_t version;
  uint32_t checksum;  /* CRC-32 of the body, checked before loading. */
  uint8_t digest[32]; /* SHA-256 of the body: the kernel's name in this process. */
  uint64_t needs_bytes, library_bytes;
} payload_header;

typedef struct loaded_kernel {
  uint8_t digest[32];
  const tx_kernel_info *info;
  const struct loaded_kernel *next;
} loaded_kernel;

static _Atomic(const loaded_kernel *) buckets[BUCKETS]; /* Only ever grow, so readers take no lock. */
static pthread_mutex_t loader_lock = PTHREAD_MUTEX_INITIALIZER;
static char *offered_features; /* Words with spaces between. Guarded by `loader_lock`. */

static uint32_t checksum(const char *data, size_t size) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
  }
  for (size_t i = 0; i < size; i++) crc = crc >> 8 ^ table[(uint8_t)(crc ^ data[i])];
  return ~crc;
}

static bool is_offered(const char *word, size_t size) {
  for (const char *at = offered_features; at && *at; at += strspn(at, " ")) {
    size_t length = strcspn(at, " ");
    if (length == size && !memcmp(at, word, size)) return true;
    at += length;
  }
  return false;
}

static XLA_FFI_Error *unusable(const XLA_FFI_CallFrame *frame, const char *cause) {
  return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                  "Tilax cannot run this compiled kernel.\nCause: %s.\n"
                  "Fix: compile or export the program again, on this machine and with this version of Tilax.",
                  cause);
}

static XLA_FFI_Error *check_needs(const XLA_FFI_CallFrame *frame, const char *needs, size_t size) {
  for (size_t start = 0, end = 0; start < size; start = ++end) {
    while (end < size && needs[end] != ' ') end++;
    if (!is_offered(needs + start, end - start)) {
      char cause[160];
      snprintf(cause, sizeof cause, "it was built for %.*s, which this machine lacks", (int)(end - start), needs + start);
      return unusable(frame, cause);
    }
  }
  return NULL;
}

/* Writes the library to `file`, loads it by `path`, and closes the file. */
static void *load_through(int file, const char *path, const char *image, size_t size, const char **problem) {
  while (size) {
    ssize_t written = write(file, image, size);
    if (written < 0 && errno != EINTR) break;
    if (written > 0) image += written, size -= written;
  }
  void *library = size ? NULL : dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) *problem = size ? strerror(errno) : dlerror();
  close(file);
  return library;
}

/* `dlopen` knows a library by its path, and both descriptors and temporary names are reused.
   So each path spells out the digest. */
static void *load_image(const uint8_t *digest, const char *image, size_t size, const char **problem) {
  char path[4096];
#ifdef MFD_CLOEXEC
  int memory = memfd_create("tilax-kernel", MFD_CLOEXEC);
  if (memory >= 0) {
    char *end = stpcpy(path, "/proc/self/fd/");
    for (int bit = 0; bit < SPELLED_BITS; bit++) end = stpcpy(end, digest[bit / 8] >> bit % 8 & 1 ? "./" : "//");
    sprintf(end, "%d", memory);
    void *library = load_through(memory, path, image, size, problem);
    if (library) return library;
  }
#endif
  const char *folder = getenv("TMPDIR");
  unsigned long long name;
  memcpy(&name, digest, sizeof name);
  snprintf(path, sizeof path, "%s/tilax-%016llx-XXXXXX", folder && *folder ? folder : "/tmp", name);
  int file = mkstemp(path);
  if (file < 0) {
    *problem = strerror(errno);
    return NULL;
  }
  void *library = load_through(file, path, image, size, problem);
  unlink(path);
  return library;
}

static _Atomic(const loaded_kernel *) *bucket_of(const uint8_t *digest) {
  return &buckets[(digest[0] << 8 | digest[1]) % BUCKETS];
}

static const tx_kernel_info *look_up(const uint8_t *digest) {
  for (const loaded_kernel *entry = atomic_load(bucket_of(digest)); entry; entry = entry->next)
    if (!memcmp(entry->digest, digest, sizeof entry->digest)) return entry->info;
  return NULL;
}

static XLA_FFI_Error *load_kernel(const XLA_FFI_CallFrame *frame, const payload_header *header, const char *body) {
  if (checksum(body, header->needs_bytes + header->library_bytes) != header->checksum)
    return unusable(frame, "its code is damaged");
  XLA_FFI_Error *error = check_needs(frame, body, header->needs_bytes);
  if (error) return error;
  const char *problem = "";
  void *library = load_image(header->digest, body + header->needs_bytes, header->library_bytes, &problem);
  if (!library)
    return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                    "Tilax cannot load this compiled kernel.\nCause: %s.\nFix: if it was compiled elsewhere, compile it "
                    "here. Otherwise set TMPDIR to a folder that has free space and allows programs.",
                    problem);
  const tx_kernel_info *info = dlsym(library, "tx_kernel");
  if (!info || info->abi_version != TX_ABI_VERSION) return unusable(frame, "another version of Tilax compiled it");
  loaded_kernel *entry = malloc(sizeof *entry);
  if (!entry) return tx_error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "Tilax is out of memory.");
  *entry = (loaded_kernel){.info = info, .next = atomic_load(bucket_of(header->digest))};
  memcpy(entry->digest, header->digest, sizeof entry->digest);
  atomic_store(bucket_of(header->digest), entry);
  return NULL;
}

/* After a kernel's first call, this reads only the header. */
static XLA_FFI_Error *find_kernel(const XLA_FFI_CallFrame *frame, const tx_kernel_info **info) {
  XLA_FFI_ByteSpan payload = tx_payload(frame);
  payload_header header;
  if (payload.len < sizeof header || memcmp(payload.ptr, "TILAXCPU", sizeof header.magic))
    return unusable(frame, "it is not a kernel for a CPU");
  memcpy(&header, payload.ptr, sizeof header);
  if (header.version != PAYLOAD_VERSION) return unusable(frame, "another version of Tilax compiled it");
  size_t body_bytes = payload.len - sizeof header;
  if (header.needs_bytes > body_bytes || header.library_bytes != body_bytes - header.needs_bytes)
    return unusable(frame, "its code is damaged");
  if ((*info = look_up(header.digest))) return NULL;

  pthread_mutex_lock(&loader_lock);
  XLA_FFI_Error *error = look_up(header.digest) ? NULL : load_kernel(frame, &header, payload.ptr + sizeof header);
  pthread_mutex_unlock(&loader_lock);
  *info = look_up(header.digest);
  return error;
}
