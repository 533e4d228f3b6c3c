// Python arguments as checked arrays. Arrays arrive through the buffer protocol, so their true extent is known;
// BF16 travels as uint16 and FP8 as uint8.
#pragma once

#include <Python.h>

#include <deque>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "simd.h"

namespace kiln {

enum Type : unsigned { kFloat32 = 1, kBf16 = 2, kFp8 = 4, kInt32 = 8, kInt64 = 16 };
constexpr unsigned kReal = kFloat32 | kBf16;
enum Access : unsigned { kRead = 0, kWrite = 1, kOptional = 2, kDense = 4 };

// An operator bound to its buffers. It may run many times, so it checks the indices it reads on every run.
using Work = std::function<void()>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The last axis is always contiguous.
struct Array {
  const char* name = "";
  char* data = nullptr;
  Type type = kFloat32;
  bool present = false;
  Index shape[4] = {}, stride[4] = {};  // strides in bytes

  explicit operator bool() const { return present; }

  template <class T>
  T* at(Index i = 0, Index j = 0) const {
    return reinterpret_cast<T*>(data + i * stride[0] + j * stride[1]);
  }

  // For kReal matrices: a vector of row `i` from column `j`, cut short at `end`.
  Floats get(Index i, Index j, Index end) const {
    return type == kBf16 ? load(at<Bf16>(i) + j, end - j) : load(at<float>(i) + j, end - j);
  }
  void put(Index i, Index j, Index end, Floats x) const {
    type == kBf16 ? store(at<Bf16>(i) + j, x, end - j) : store(at<float>(i) + j, x, end - j);
  }

  void expect(std::initializer_list<Index> wanted) const {
    if (!present || std::equal(wanted.begin(), wanted.end(), shape)) return;
    std::string expected, found;
    for (std::size_t axis = 0; axis < wanted.size(); ++axis) {
      expected += (axis ? ", " : "") + std::to_string(wanted.begin()[axis]);
      found += (axis ? ", " : "") + std::to_string(shape[axis]);
    }
    throw std::invalid_argument(std::string(name) + " has shape [" + found + "], expected [" + expected + "]");
  }
};

// Reads a call's arguments in order, and holds their buffers for as long as it lives.
class Arguments {
 public:
  explicit Arguments(PyObject* tuple) : tuple_(tuple) {}
  Arguments(const Arguments&) = delete;
  ~Arguments() {
    for (Py_buffer& buffer : held_) PyBuffer_Release(&buffer);
  }

  Array array(const char* name, unsigned types, int axes, unsigned access = kRead) {
    PyObject* object = next();
    Array array;
    array.name = name;
    if (object == Py_None && (access & kOptional)) return array;
    Py_buffer& buffer = held_.emplace_back();
    check(PyObject_GetBuffer(object, &buffer, access & kWrite ? PyBUF_RECORDS : PyBUF_RECORDS_RO) == 0, name,
          access & kWrite ? "must be a writable array" : "must be an array");
    check(type_of(buffer) & types, name, "has an unsupported dtype");
    check(buffer.ndim == axes, name, "has the wrong number of axes");
    check(std::uintptr_t(buffer.buf) % buffer.itemsize == 0, name, "is not aligned");
    array.data = static_cast<char*>(buffer.buf);
    array.type = Type(type_of(buffer));
    array.present = true;
    Index extent = buffer.itemsize;  // bytes that the later axes span
    for (int axis = axes - 1; axis >= 0; --axis) {
      Index size = array.shape[axis] = buffer.shape[axis];
      check(size < (Index(1) << 31), name, "is too large");
      Index stride = array.stride[axis] = size > 1 && buffer.len > 0 ? buffer.strides[axis] : extent;
      check(stride >= 0 && stride % buffer.itemsize == 0, name, "has an unsupported stride");
      check(stride == extent || !(axis == axes - 1 || (access & kDense)), name, "must be contiguous");
      check(stride >= extent || !(access & kWrite), name, "overlaps itself");
      extent += std::max<Index>(size - 1, 0) * stride;
    }
    return array;
  }

  float number(const char* name) {
    double value = PyFloat_AsDouble(next());
    check(!PyErr_Occurred() && std::isfinite(float(value)), name, "must be a finite number");
    return float(value);
  }

  Index count(const char* name) {
    long long value = PyLong_AsLongLong(next());
    check(value >= 0 && value < (1ll << 31), name, "must be a whole number, not negative");
    return value;
  }

  // The largest FP8 value of the target; 0 where `optional` and nothing is rounded.
  float limit(bool optional) {
    float value = number("limit");
    require(value == 240 || value == 448 || (optional && value == 0), "limit must be 240 or 448");
    return value;
  }

  void finish() const { require(position_ == PyTuple_Size(tuple_), "too many arguments"); }

 private:
  PyObject* next() {
    require(position_ < PyTuple_Size(tuple_), "too few arguments");
    return PyTuple_GetItem(tuple_, position_++);
  }

  static void check(bool condition, const char* name, const char* complaint) {
    if (condition) return;
    PyErr_Clear();
    throw std::invalid_argument(std::string(name) + " " + complaint);
  }

  static unsigned type_of(const Py_buffer& buffer) {
    if (!buffer.format || !buffer.format[0] || buffer.format[1]) return 0;
    switch (buffer.format[0]) {
      case 'f': return kFloat32;
      case 'H': return kBf16;
      case 'B': return kFp8;
      case 'i': return kInt32;
      case 'l':
      case 'q': return buffer.itemsize == 8 ? unsigned(kInt64) : 0;
      default: return 0;
    }
  }

  PyObject* tuple_;
  Py_ssize_t position_ = 0;
  std::deque<Py_buffer> held_;
};

}  // namespace kiln
