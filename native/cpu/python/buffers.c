/* A second module in the extension's library, `tinynet._cpu_buffers`, which runs a plan on Python's buffers.
 * Through cffi, taking the arrays' addresses and passing them would cost a tenth of a small prediction. */
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#include "plan.h"

/* The address of a contiguous and aligned array, or null. It stays valid while the caller holds the array. */
static void *floats_of(PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)) {
        PyErr_Clear();
        return NULL;
    }
    void *floats = (uintptr_t)view.buf % sizeof(float) ? NULL : view.buf;
    PyBuffer_Release(&view);
    return floats;
}

enum { CONTEXT, SAMPLES, BATCH, SETUP, INPUT, OUTPUTS, ARGUMENTS };

/* run(address of a RunContext, samples, batch, setup, input, list of outputs) does as tn_run, on arrays of float32.
 * It returns None, having done nothing, if an array is not contiguous or not aligned. */
static PyObject *run(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "run takes %d arguments", ARGUMENTS);
    const RunContext *context = PyLong_AsVoidPtr(arguments[CONTEXT]);
    const int64_t samples = PyLong_AsLongLong(arguments[SAMPLES]), batch = PyLong_AsLongLong(arguments[BATCH]);
    const Py_ssize_t outputs = PyList_Size(arguments[OUTPUTS]);
    if (PyErr_Occurred()) return NULL;
    for (Py_ssize_t i = 0; i <= outputs; i++)
        if (!(context->arrays[i] = floats_of(i ? PyList_GetItem(arguments[OUTPUTS], i - 1) : arguments[INPUT])))
            return Py_NewRef(Py_None);
    const bool setup = arguments[SETUP] == Py_True;
    PyThreadState *thread = PyEval_SaveThread();
    const int64_t status = tn_run(context->plan, context->pace, context->bases, NULL, 0, samples, batch, setup);
    PyEval_RestoreThread(thread);
    return PyLong_FromLongLong(status);
}

PyMODINIT_FUNC PyInit__cpu_buffers(void) {
    static PyMethodDef methods[] = {{"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tinynet._cpu_buffers", .m_methods = methods};
    return PyModuleDef_Init(&definition);
}
