/* Compares the buffers of a call with those that its kernel was compiled for. A kernel trusts their types and sizes.

   A signature lists the operands and then the results, each as a type and a number of elements, with a space after each
   word: "float32[48] int32[1] -> float32[48] ". signature.py writes it. */
#ifndef TX_FFI_BUFFERS_H
#define TX_FFI_BUFFERS_H

#include "ffi_support.h"

/* NumPy's names, by XLA's numbers. The numbers never change, but older headers lack the names of some. */
static const char *const tx_type_names[] = {
    [1] = "bool",           [2] = "int8",             [3] = "int16",            [4] = "int32",
    [5] = "int64",          [6] = "uint8",            [7] = "uint16",           [8] = "uint32",
    [9] = "uint64",         [10] = "float16",         [11] = "float32",         [12] = "float64",
    [15] = "complex64",     [16] = "bfloat16",        [17] = "token",           [18] = "complex128",
    [19] = "float8_e5m2",   [20] = "float8_e4m3fn",   [21] = "int4",            [22] = "uint4",
    [23] = "float8_e4m3b11fnuz", [24] = "float8_e5m2fnuz", [25] = "float8_e4m3fnuz", [26] = "int2",
    [27] = "uint2",         [28] = "float8_e4m3",     [29] = "float8_e3m4",     [30] = "int1",
    [31] = "uint1",         [32] = "float4_e2m1fn",   [33] = "float8_e8m0fnu",
};

enum { TX_LONGEST_WORD = 48 };

/* This runs on every call, where printf would cost more than a small kernel. */
static inline char *tx_put_buffer(char *end, const XLA_FFI_Buffer *buffer) {
  bool is_listed = (size_t)buffer->dtype < sizeof tx_type_names / sizeof *tx_type_names && tx_type_names[buffer->dtype];
  end = stpcpy(stpcpy(end, is_listed ? tx_type_names[buffer->dtype] : "other"), "[");
  uint64_t elements = 1, power = 1;
  for (int64_t axis = 0; axis < buffer->rank; axis++) elements *= buffer->dims[axis];
  while (elements / power >= 10) power *= 10;
  for (; power; power /= 10) *end++ = '0' + elements / power % 10;
  return stpcpy(end, "] ");
}

/* A kernel from Tilax 0.1.0 has no signature, and is trusted. */
static inline XLA_FFI_Error *tx_check_buffers(const XLA_FFI_CallFrame *frame, const char *signature, size_t size) {
  if (!size) return NULL;
  char found[(tx_buffer_count(frame) + 1) * TX_LONGEST_WORD], *end = found;
  for (int64_t i = 0; i < frame->args.size; i++) end = tx_put_buffer(end, tx_buffer(frame, i));
  end = stpcpy(end, "-> ");
  for (int64_t i = frame->args.size; i < tx_buffer_count(frame); i++) end = tx_put_buffer(end, tx_buffer(frame, i));
  if ((size_t)(end - found) == size && !memcmp(found, signature, size)) return NULL;
  return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                  "Tilax cannot run this kernel on these buffers.\n"
                  "Cause: by type and number of elements, it was compiled for %.*s, and the call has %.*s.\n"
                  "Fix: trace or export the program again. If nothing edited it after tracing, this is a bug in Tilax.",
                  (int)size - 1, signature, (int)(end - found) - 1, found);
}

#endif
