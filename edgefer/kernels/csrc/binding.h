/* Helpers for the Python bindings: acquiring buffers and validating arguments. */
#ifndef EDGEFER_BINDING_H
#define EDGEFER_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "kernels.h"

enum { MAX_BUFFERS = 6 };

/* The buffers that one call has acquired, and must release. */
typedef struct {
    Py_buffer views[MAX_BUFFERS];
    int count;
} BufferSet;

static inline Py_buffer *acquire_buffer(BufferSet *buffers, PyObject *object, int flags) {
    Py_buffer *view = &buffers->views[buffers->count];
    if (PyObject_GetBuffer(object, view, flags | PyBUF_FORMAT) < 0) return NULL;
    buffers->count++;
    return view;
}

static inline void release_buffers(BufferSet *buffers) {
    while (buffers->count) PyBuffer_Release(&buffers->views[--buffers->count]);
}

/* Return `condition`. If it is false, set a ValueError with `message`. */
static inline bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static inline bool has_format(const Py_buffer *view, const char *format) { return !strcmp(view->format, format); }

static inline bool read_element_type(const Py_buffer *view, ElementType *element_type) {
    if (has_format(view, "b"))
        *element_type = INT8;
    else if (has_format(view, "B"))
        *element_type = UINT8;
    else
        *element_type = FLOAT32;
    return require(*element_type != FLOAT32 || has_format(view, "f"), "a tensor must be float32, int8 or uint8");
}

static inline bool require_argument_count(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
    return count == expected;
}

static inline bool read_number(PyObject *object, double *value) {
    if (PyFloat_CheckExact(object))
        *value = PyFloat_AS_DOUBLE(object);
    else /* PyFloat_AsDouble would allocate a float for an int. */
        *value = PyLong_Check(object) ? PyLong_AsDouble(object) : PyFloat_AsDouble(object);
    return *value != -1 || !PyErr_Occurred();
}

/* Read a sequence of exactly `count` numbers. It runs several times faster than PyArg_ParseTuple. */
static inline bool read_numbers(PyObject *object, Py_ssize_t count, double *values) {
    PyObject *tuple = object;
    if (PyTuple_Check(object))
        Py_INCREF(tuple);
    else
        tuple = PySequence_Tuple(object);
    bool valid = tuple && require(PyTuple_GET_SIZE(tuple) == count, "a sequence of numbers has the wrong length");
    for (Py_ssize_t i = 0; valid && i < count; i++) valid = read_number(PyTuple_GET_ITEM(tuple, i), &values[i]);
    Py_XDECREF(tuple);
    return valid;
}

static inline bool read_region(PyObject *object, SamplingRegion *region) {
    double values[4];
    if (!read_numbers(object, 4, values)) return false;
    *region = (SamplingRegion){.x = values[0], .y = values[1], .step = values[2], .angle = values[3]};
    return true;
}

/* Defined in binding_results.c; _native.pyi gives their signatures. */
PyObject *bind_decode_faces(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *bind_decode_scores(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *bind_measure_face(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *bind_frame_face(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *bind_overlaps_any(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *bind_is_in_bounds(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
