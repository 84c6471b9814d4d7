/* From a payload (see cpu.py) to the kernel in it.

   A library takes five mappings, and Linux allows a process about 65,000. So each is unloaded once XLA has dropped the
   last executable that holds it. Past MOST_LOADED, the one that has been idle longest goes too: every call brings its
   payload, so it can be loaded again. A library is never unloaded while a call is using it. */
#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ffi_buffers.h"
#include "kernel_abi.h"

enum { PAYLOAD_VERSION = 1, BUCKETS = 4096, SPELLED_BITS = 128 };

#ifndef MOST_LOADED
#define MOST_LOADED 2048
#endif

/* The body follows: what the library needs of the machine, as words with spaces between, then the library. */
typedef struct {
  char magic[8];
  uint32_t version;
  uint32_t checksum;  /* CRC-32 of the body, checked before loading. */
  uint8_t digest[32]; /* SHA-256 of the body: the kernel's name in this process. */
  uint64_t needs_bytes, library_bytes;
} payload_header;

typedef struct known_kernel {
  struct known_kernel *next;
  uint8_t digest[32];
  int64_t owners, users; /* The ops of executables that hold it, and the calls and teams that are running it. */
  bool was_owned;        /* The host of a GPU program has no owners, and keeps its kernels between calls. */
  uint64_t last_use;
  void *library; /* Or NULL. The rest is set with it, and does not change while there are users. */
  const tx_kernel_info *info;
  const char *signature;
  size_t signature_bytes;
} known_kernel;

static pthread_mutex_t loader_lock = PTHREAD_MUTEX_INITIALIZER; /* Guards all of these. */
static known_kernel *buckets[BUCKETS];
static int64_t loaded_count;
static uint64_t use_count;
static char *offered_features; /* Words, each with a space on either side. */

static uint32_t checksum(const char *data, size_t size) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
  }
  for (size_t i = 0; i < size; i++) crc = crc >> 8 ^ table[(uint8_t)(crc ^ data[i])];
  return ~crc;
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
    char word[128], cause[192];
    snprintf(word, sizeof word, " %.*s ", (int)(end - start), needs + start);
    if (!offered_features || !strstr(offered_features, word)) {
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
  fenv_t floats; /* A library that was linked with crtfastmath.o would leave this thread flushing subnormals. */
  fegetenv(&floats);
  void *library = size ? NULL : dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) *problem = size ? strerror(errno) : dlerror();
  fesetenv(&floats);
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

/* The table. The caller holds `loader_lock`. */

static known_kernel **link_to(const uint8_t *digest) {
  known_kernel **link = &buckets[(digest[0] << 8 | digest[1]) % BUCKETS];
  while (*link && memcmp((*link)->digest, digest, sizeof (*link)->digest)) link = &(*link)->next;
  return link;
}

/* Returns NULL when memory has run out. */
static known_kernel *find_or_add(const uint8_t *digest) {
  known_kernel **link = link_to(digest);
  if (!*link && (*link = calloc(1, sizeof **link))) memcpy((*link)->digest, digest, sizeof (*link)->digest);
  return *link;
}

static void unload(known_kernel *kernel) {
  if (kernel->library) dlclose(kernel->library), loaded_count--;
  kernel->library = NULL;
}

static void forget_if_unwanted(known_kernel *kernel) {
  if (kernel->owners || kernel->users || (kernel->library && !kernel->was_owned)) return;
  unload(kernel);
  *link_to(kernel->digest) = kernel->next;
  free(kernel);
}

static void unload_longest_idle(void) {
  known_kernel *oldest = NULL;
  for (int bucket = 0; bucket < BUCKETS; bucket++)
    for (known_kernel *kernel = buckets[bucket]; kernel; kernel = kernel->next)
      if (kernel->library && !kernel->users && (!oldest || kernel->last_use < oldest->last_use)) oldest = kernel;
  if (!oldest) return;
  unload(oldest);
  forget_if_unwanted(oldest);
}

static XLA_FFI_Error *load(const XLA_FFI_CallFrame *frame, const payload_header *header, known_kernel *kernel) {
  const char *body = tx_payload(frame).ptr + sizeof *header;
  if (checksum(body, header->needs_bytes + header->library_bytes) != header->checksum)
    return unusable(frame, "its code is damaged");
  XLA_FFI_Error *error = check_needs(frame, body, header->needs_bytes);
  if (error) return error;
  if (loaded_count >= MOST_LOADED) unload_longest_idle();
  const char *problem = "";
  kernel->library = load_image(header->digest, body + header->needs_bytes, header->library_bytes, &problem);
  if (!kernel->library)
    return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                    "Tilax cannot load this compiled kernel.\nCause: %s.\nFix: if it was compiled elsewhere, compile it "
                    "here. Otherwise set TMPDIR to a folder that has free space and allows programs.",
                    problem);
  loaded_count++;
  kernel->info = dlsym(kernel->library, "tx_kernel");
  kernel->signature = dlsym(kernel->library, "tx_signature");
  kernel->signature_bytes = kernel->signature ? strlen(kernel->signature) : 0;
  if (kernel->info && kernel->info->abi_version == TX_ABI_VERSION) return NULL;
  unload(kernel);
  return unusable(frame, "another version of Tilax compiled it");
}

/* Users. */

/* Returns what is wrong with the call's payload, or NULL. */
static const char *read_header(const XLA_FFI_CallFrame *frame, payload_header *header) {
  XLA_FFI_ByteSpan payload = tx_payload(frame);
  if (payload.len < sizeof *header || memcmp(payload.ptr, "TILAXCPU", sizeof header->magic))
    return "it is not a kernel for a CPU";
  memcpy(header, payload.ptr, sizeof *header);
  if (header->version != PAYLOAD_VERSION) return "another version of Tilax compiled it";
  size_t body_bytes = payload.len - sizeof *header;
  if (header->needs_bytes > body_bytes || header->library_bytes != body_bytes - header->needs_bytes)
    return "its code is damaged";
  return NULL;
}

/* Adds `change` to `count`, which is the kernel's `users` or `owners`. The kernel may then be gone. */
static void change_count(known_kernel *kernel, int64_t *count, int change) {
  pthread_mutex_lock(&loader_lock);
  *count += change;
  forget_if_unwanted(kernel);
  pthread_mutex_unlock(&loader_lock);
}

static void add_user(known_kernel *kernel) { change_count(kernel, &kernel->users, 1); }
static void remove_user(known_kernel *kernel) { change_count(kernel, &kernel->users, -1); }

/* Finds the call's kernel, and adds a user to it unless there is an error. Once it is loaded, this reads only the header. */
static XLA_FFI_Error *use_kernel(const XLA_FFI_CallFrame *frame, known_kernel **found) {
  payload_header header;
  const char *problem = read_header(frame, &header);
  if (problem) return unusable(frame, problem);
  pthread_mutex_lock(&loader_lock);
  known_kernel *kernel = *found = find_or_add(header.digest);
  XLA_FFI_Error *error = NULL;
  if (!kernel) error = tx_error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "Tilax is out of memory.");
  else if (!kernel->library && (error = load(frame, &header, kernel))) forget_if_unwanted(kernel);
  else kernel->users++, kernel->last_use = use_count++;
  pthread_mutex_unlock(&loader_lock);
  return error;
}

/* Owners. XLA keeps a state for each op of an executable, and deletes it with the executable. */

static void remove_owner(void *state) {
  known_kernel *kernel = state;
  change_count(kernel, &kernel->owners, -1);
}

/* Returns NULL if XLA refuses the type. The caller holds `loader_lock`. */
static XLA_FFI_TypeId *owner_type(const XLA_FFI_CallFrame *frame) {
  static const XLA_FFI_TypeInfo info = {.struct_size = XLA_FFI_TypeInfo_STRUCT_SIZE, .deleter = remove_owner};
  static XLA_FFI_TypeId id;
  static char name[64];
  if (id.type_id) return &id;
  /* A process may hold two builds of this handler, and each needs a name of its own. */
  int size = snprintf(name, sizeof name, "tilax.kernel.%p", (void *)&id);
  XLA_FFI_Type_Register_Args args = {
      .struct_size = XLA_FFI_Type_Register_Args_STRUCT_SIZE, .name = {name, size}, .type_id = &id, .type_info = &info};
  return tx_succeeded(frame, frame->api->XLA_FFI_Type_Register(&args)) ? &id : NULL;
}

/* Nothing is loaded yet, and nothing reported: a program may be compiled on a machine that cannot run it. */
static void add_owner(const XLA_FFI_CallFrame *frame) {
  payload_header header;
  if (read_header(frame, &header)) return;
  pthread_mutex_lock(&loader_lock);
  XLA_FFI_TypeId *type = owner_type(frame);
  known_kernel *kernel = type ? find_or_add(header.digest) : NULL;
  if (kernel) kernel->owners++, kernel->was_owned = true;
  pthread_mutex_unlock(&loader_lock);
  XLA_FFI_State_Set_Args args = {.struct_size = XLA_FFI_State_Set_Args_STRUCT_SIZE,
                                 .ctx = frame->ctx,
                                 .stage = XLA_FFI_ExecutionStage_INSTANTIATE,
                                 .type_id = type,
                                 .state = kernel};
  /* If XLA refuses the state, this owner stays for good, and only MOST_LOADED unloads the kernel. */
  if (kernel) tx_succeeded(frame, frame->api->XLA_FFI_State_Set(&args));
}
