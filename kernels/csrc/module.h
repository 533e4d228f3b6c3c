// The Python module, compiled once per instruction set by the stubs beside it.
//
// An operator does not run when it is called. It checks its arguments and returns a callable that is bound to
// those buffers, which lets a whole decode step be prepared once and run many times.
#pragma once

#include "arguments.h"  // first, as Python.h asks
#include "attention.h"
#include "experts.h"
#include "latent.h"
#include "linear.h"
#include "mxfp4.h"
#include "rounding.h"
#include "rowwise.h"
#include "selection.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace kiln {

struct Call {
  explicit Call(PyObject* tuple) : arguments(tuple) {}
  Arguments arguments;
  Work work;
};

template <class Body>
PyObject* translating_errors(const Body& body) {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

inline Call* call_in(PyObject* capsule) { return static_cast<Call*>(PyCapsule_GetPointer(capsule, nullptr)); }

inline PyObject* run_call(PyObject* capsule, PyObject*) {
  return translating_errors([&] {
    Call* call = call_in(capsule);
    {
      WithoutGil released;
      call->work();
    }
    return Py_NewRef(Py_None);
  });
}

template <Work (*Bind)(Arguments&)>
PyObject* bind_call(PyObject*, PyObject* tuple) {
  static PyMethodDef run{"run", run_call, METH_NOARGS, "Run the operator on the buffers it was given."};
  return translating_errors([&]() -> PyObject* {
    auto call = std::make_unique<Call>(tuple);
    call->work = Bind(call->arguments);
    call->arguments.finish();
    PyObject* capsule = PyCapsule_New(call.get(), nullptr, [](PyObject* self) { delete call_in(self); });
    if (!capsule) return nullptr;
    call.release();
    PyObject* callable = PyCFunction_New(&run, capsule);
    Py_DECREF(capsule);
    return callable;
  });
}

inline PyObject* set_threads(PyObject*, PyObject* tuple) {
  return translating_errors([&] {
    Index count = Arguments(tuple).count("threads");
    require(count > 0, "threads must be at least 1");
    Pool::threads = int(std::min<Index>(count, kMaxThreads));
    return Py_NewRef(Py_None);
  });
}

inline PyObject* worker_ids(PyObject*, PyObject*) {
  return translating_errors([] {
    const std::vector<long> ids = Pool::instance().worker_ids();
    PyObject* list = PyList_New(ids.size());
    for (std::size_t i = 0; list && i < ids.size(); ++i) PyList_SetItem(list, i, PyLong_FromLong(ids[i]));
    return list;
  });
}

// Fastest first. The compiler's checks include whether the operating system saves the wide registers.
inline PyObject* supported_variants(PyObject*, PyObject*) {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi"))
        return Py_BuildValue("(sss)", "avx512", "avx2", "portable");
      // Only on AMD's cores has that instruction been measured to beat float32.
      return __builtin_cpu_is("amd") ? Py_BuildValue("(ssss)", "avx512bf16", "avx512", "avx2", "portable")
                                     : Py_BuildValue("(ssss)", "avx512", "avx512bf16", "avx2", "portable");
    }
    return Py_BuildValue("(ss)", "avx2", "portable");
  }
#endif
  return Py_BuildValue("(s)", "portable");
}

inline PyObject* create_module(const char* name) {
  static PyMethodDef methods[] = {
      {"attention", bind_call<bind_attention>, METH_VARARGS, nullptr},
      {"column_maxabs", bind_call<bind_column_maxabs>, METH_VARARGS, nullptr},
      {"experts", bind_call<bind_experts>, METH_VARARGS, nullptr},
      {"gated_activation", bind_call<bind_gated_activation>, METH_VARARGS, nullptr},
      {"gather_rows", bind_call<bind_gather_rows>, METH_VARARGS, nullptr},
      {"latent_attention", bind_call<bind_latent_attention>, METH_VARARGS, nullptr},
      {"linear", bind_call<bind_linear<false>>, METH_VARARGS, nullptr},
      {"mxfp4_experts", bind_call<bind_mxfp4_experts>, METH_VARARGS, nullptr},
      {"rms_norm", bind_call<bind_rms_norm>, METH_VARARGS, nullptr},
      {"rotate", bind_call<bind_rotate>, METH_VARARGS, nullptr},
      {"route", bind_call<bind_route>, METH_VARARGS, nullptr},
      {"score_tokens", bind_call<bind_score_tokens>, METH_VARARGS, nullptr},
      {"stacked_linear", bind_call<bind_linear<true>>, METH_VARARGS, nullptr},
      {"through_fp8", bind_call<bind_through_fp8>, METH_VARARGS, nullptr},
      {"to_fp8", bind_call<bind_to_fp8>, METH_VARARGS, nullptr},
      {"top_tokens", bind_call<bind_top_tokens>, METH_VARARGS, nullptr},
      {"set_threads", set_threads, METH_VARARGS, nullptr},
      {"supported_variants", supported_variants, METH_NOARGS, nullptr},
      {"worker_ids", worker_ids, METH_NOARGS, nullptr},
      {},
  };
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, name, nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&definition);
}

}  // namespace kiln
