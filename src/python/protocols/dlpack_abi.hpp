// The structs of DLPack 1.3, declared from its specification.
#pragma once

#include <cstddef>
#include <cstdint>

namespace devbuf::dlpack {

inline constexpr std::uint32_t major_version = 1;
inline constexpr std::uint32_t minor_version = 3;

namespace device_type {
inline constexpr int cpu = 1;
inline constexpr int cuda = 2;
inline constexpr int cuda_host = 3;
inline constexpr int cuda_managed = 13;
}  // namespace device_type

namespace flag {
inline constexpr std::uint64_t read_only = 1;
inline constexpr std::uint64_t copied = 2;
inline constexpr std::uint64_t padded = 4;  // each sub-byte element has a byte to itself
}  // namespace flag

// DLPack's code for 4-bit floats. Two in a byte are the only vector type that devbuf names.
inline constexpr int float4_code = 17;
inline constexpr int float6_code = 15;  // the first of the two codes for 6-bit floats

struct version_number {
  std::uint32_t major;
  std::uint32_t minor;
};

struct tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;  // in elements
  std::uint64_t byte_offset;
};

struct legacy_tensor {
  static constexpr const char* capsule_name = "dltensor";
  static constexpr const char* used_name = "used_dltensor";

  tensor described;
  void* manager;
  void (*deleter)(legacy_tensor*);
};

struct versioned_tensor {
  static constexpr const char* capsule_name = "dltensor_versioned";
  static constexpr const char* used_name = "used_dltensor_versioned";

  version_number version;
  void* manager;
  void (*deleter)(versioned_tensor*);
  std::uint64_t flags;
  tensor described;
};

// DLPack's exchange table. Its functions return 0, or -1 with an exception set, and never wait.
struct exchange_api {
  static constexpr const char* capsule_name = "dlpack_exchange_api";

  version_number version;
  const exchange_api* older;
  void* allocate;
  int (*from_object)(void* object, versioned_tensor** out);
  void* to_object;
  int (*borrow_from_object)(void* object, tensor* out);  // may be null; gives no flags
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

static_assert(sizeof(tensor) == 48 && offsetof(tensor, shape) == 24);
static_assert(sizeof(legacy_tensor) == 64);
static_assert(sizeof(versioned_tensor) == 80 && offsetof(versioned_tensor, described) == 32);
static_assert(sizeof(exchange_api) == 56 && offsetof(exchange_api, from_object) == 24);

}  // namespace devbuf::dlpack
