/* The Python binding. Every shape and index is checked here, so no argument can cause an out-of-bounds access. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <string.h>

#include "kernel.h"

typedef struct {
    Py_buffer views[8];
    int count;
} Buffers;

enum { READ = PyBUF_C_CONTIGUOUS, WRITE = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, STRIDED = PyBUF_STRIDES };

/* Gets the buffer of an array with `dimensions` axes and one of `types` (f float32, e float16, H bfloat16, i int32).
 * After an error this returns an empty buffer, so that a caller can get all of its buffers and then check once. */
static const Py_buffer *take(Buffers *held, PyObject *array, int dimensions, const char *types, int access) {
    static Py_ssize_t zeros[3];
    static const Py_buffer nothing = {.format = "f", .shape = zeros, .strides = zeros};
    Py_buffer *view = &held->views[held->count];
    if (!array || PyErr_Occurred() || PyObject_GetBuffer(array, view, access | PyBUF_FORMAT)) return &nothing;
    held->count++;
    if (view->ndim == dimensions && strlen(view->format) == 1 && strchr(types, view->format[0])) return view;
    PyErr_Format(PyExc_TypeError, "expected an array with %d axes and a type among '%s'", dimensions, types);
    return &nothing;
}

static PyObject *unless_none(PyObject *object) { return object == Py_None ? NULL : object; }

static PyObject *release(Buffers *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int require(int condition) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "shapes or indices do not fit together");
    return !PyErr_Occurred();
}

#define RUN(condition, call)                       \
    if (require(condition)) {                      \
        PyThreadState *saved = PyEval_SaveThread(); \
        call;                                      \
        PyEval_RestoreThread(saved);               \
    }

static WeightType type_of(const Py_buffer *weights) {
    if (weights->format[0] == 'H') return BFLOAT16;
    return weights->format[0] == 'e' ? FLOAT16 : FLOAT32;
}

static int is_packing_of(const Py_buffer *packed, long outputs, long inputs) {
    return packed->shape[0] == panels_of(outputs) && packed->shape[1] == inputs && packed->shape[2] == PANEL;
}

static PyObject *py_pack(PyObject *module, PyObject *args) {
    PyObject *a, *b;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OO", &a, &b)) return NULL;
    const Py_buffer *from = take(&held, a, 2, "feH", STRIDED), *to = take(&held, b, 3, "feH", WRITE);
    Pack job = {from->buf, from->strides[0], from->strides[1], to->buf, from->shape[0], from->shape[1], type_of(to)};
    RUN(type_of(from) == job.type && is_packing_of(to, job.outputs, job.inputs), pack(&job))
    return release(&held);
}

static PyObject *py_linear(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d, *e;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OOOOO", &a, &b, &c, &d, &e)) return NULL;
    const Py_buffer *x = take(&held, a, 2, "f", READ), *packed = take(&held, b, 3, "feH", READ);
    const Py_buffer *bias = take(&held, unless_none(c), 1, "f", READ), *residual = take(&held, unless_none(d), 2, "f", READ);
    const Py_buffer *out = take(&held, e, 2, "f", WRITE);
    Linear job = {x->buf, packed->buf, bias->buf, residual->buf, out->buf,
                  x->shape[0], x->shape[1], out->shape[1], type_of(packed)};
    RUN(is_packing_of(packed, job.outputs, job.inputs) && out->shape[0] == job.rows &&
            (!job.bias || bias->shape[0] == job.outputs) && (!job.residual || residual->len == out->len),
        linear(&job))
    return release(&held);
}

static int are_below(const Py_buffer *indices, long end) {
    const int32_t *values = indices->buf;
    int outside = 0;
    for (long at = 0; at < indices->shape[0]; at++) outside |= (uint32_t)values[at] >= (uint32_t)end;
    return !outside;
}

static int spans_fit(const Py_buffer *spans, long rows, long length, long longest) {
    if (spans->shape[0] != rows || spans->shape[1] != 2) return 0;
    for (const int32_t *span = spans->buf; rows--; span += 2) {
        if (span[0] < 0 || span[0] >= span[1] || span[1] > length || span[1] - span[0] > longest) return 0;
    }
    return 1;
}

static int bias_fits(const Py_buffer *bias, const Attention *job) {
    const Py_ssize_t *shape = bias->shape, *strides = bias->strides;
    return shape[0] == job->rows && shape[1] == job->heads && (strides[2] == 4 || shape[2] == 1) &&
           (strides[0] | strides[1]) % 4 == 0;
}

static PyObject *py_attend(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d, *e, *f, *g, *h;
    long window;
    float scale, cap;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OOOOOOOlOff", &a, &b, &c, &d, &e, &f, &g, &window, &h, &scale, &cap)) return NULL;
    const Py_buffer *qkv = take(&held, a, 3, "f", READ), *keys = take(&held, b, 3, "f", WRITE);
    const Py_buffer *values = take(&held, c, 3, "f", WRITE), *paths = take(&held, d, 1, "i", READ);
    const Py_buffer *spans = take(&held, e, 2, "i", READ), *mapping = take(&held, unless_none(f), 1, "i", READ);
    const Py_buffer *bias = take(&held, unless_none(g), 3, "f", STRIDED), *out = take(&held, h, 2, "f", WRITE);
    const Attention job = {
        .qkv = qkv->buf, .rows = qkv->shape[0], .qkv_heads = qkv->shape[1], .width = qkv->shape[2],
        .heads = qkv->shape[1] - (mapping->buf ? 2 * keys->shape[0] : 0),
        .keys = keys->buf, .values = values->buf,
        .kv_heads = keys->shape[0], .slots = keys->shape[1], .padded = keys->shape[2],
        .paths = paths->buf, .spans = spans->buf, .slot_mapping = mapping->buf, .window = window,
        .bias = bias->buf, .row_stride = bias->strides[0] / 4, .head_stride = bias->strides[1] / 4,
        .scale = scale ? scale : 1 / sqrtf(qkv->shape[2]), .cap = cap, .out = out->buf,
    };
    RUN(job.kv_heads > 0 && job.heads > 0 && job.heads % job.kv_heads == 0 && job.width <= job.padded &&
            job.padded <= MAX_HEAD && job.padded % HEAD_STEP == 0 && values->len == keys->len && window >= 0 &&
            out->shape[0] == job.rows && out->shape[1] == job.heads * job.width && are_below(paths, job.slots) &&
            spans_fit(spans, job.rows, paths->shape[0], job.bias ? bias->shape[2] : paths->shape[0]) &&
            (!job.slot_mapping || (mapping->shape[0] == job.rows && are_below(mapping, job.slots))) &&
            (!job.bias || bias_fits(bias, &job)),
        attend(&job))
    return release(&held);
}

static PyObject *py_norm(PyObject *module, PyObject *args) {
    PyObject *a, *b, *c, *d;
    float epsilon;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OOOfO", &a, &b, &c, &epsilon, &d)) return NULL;
    const Py_buffer *x = take(&held, a, 3, "f", READ), *weight = take(&held, b, 2, "f", READ);
    const Py_buffer *bias = take(&held, unless_none(c), 2, "f", READ), *out = take(&held, d, 3, "f", WRITE);
    RUN(weight->shape[1] == x->shape[2] && (!bias->buf || bias->len == weight->len) && out->len == x->len,
        norm(x->buf, weight->buf, bias->buf, out->buf, x->shape[0], x->shape[1], weight->shape[0], x->shape[2], epsilon))
    return release(&held);
}

static PyObject *py_rotate(PyObject *module, PyObject *args) {
    PyObject *a, *b;
    long rotated;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OOl", &a, &b, &rotated)) return NULL;
    const Py_buffer *x = take(&held, a, 3, "f", WRITE), *cos_sin = take(&held, b, 3, "f", READ);
    RUN(rotated <= x->shape[1] && cos_sin->shape[0] == x->shape[0] && cos_sin->shape[1] == 2 &&
            2 * cos_sin->shape[2] <= x->shape[2],
        rotate(x->buf, cos_sin->buf, x->shape[0], x->shape[1], rotated, x->shape[2], cos_sin->shape[2]))
    return release(&held);
}

static PyObject *activate(PyObject *args, void (*function)(const float *, float *, long)) {
    PyObject *a, *b;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OO", &a, &b)) return NULL;
    const Py_buffer *x = take(&held, a, 2, "f", READ), *out = take(&held, b, 2, "f", WRITE);
    RUN(out->len == x->len, function(x->buf, out->buf, x->len / 4))
    return release(&held);
}

static PyObject *gate(PyObject *args, void (*function)(const float *, float *, long, long)) {
    PyObject *a, *b;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OO", &a, &b)) return NULL;
    const Py_buffer *x = take(&held, a, 2, "f", READ), *out = take(&held, b, 2, "f", WRITE);
    RUN(x->shape[0] == out->shape[0] && x->shape[1] == 2 * out->shape[1], function(x->buf, out->buf, out->shape[0], out->shape[1]))
    return release(&held);
}

static PyObject *py_relu(PyObject *module, PyObject *args) { return activate(args, relu); }
static PyObject *py_gelu(PyObject *module, PyObject *args) { return activate(args, gelu); }
static PyObject *py_exact_gelu(PyObject *module, PyObject *args) { return activate(args, exact_gelu); }
static PyObject *py_swiglu(PyObject *module, PyObject *args) { return gate(args, swiglu); }
static PyObject *py_geglu(PyObject *module, PyObject *args) { return gate(args, geglu); }

static PyObject *py_moments(PyObject *module, PyObject *array) {
    double out[3] = {0};
    Buffers held = {.count = 0};
    const Py_buffer *values = take(&held, array, 1, "f", READ);
    RUN(1, moments(values->buf, values->shape[0], out))
    Py_XDECREF(release(&held));
    return PyErr_Occurred() ? NULL : Py_BuildValue("ddd", out[0], out[1], out[2]);
}

static PyObject *py_top_k(PyObject *module, PyObject *args) {
    PyObject *a, *b;
    long found = 0;
    Buffers held = {.count = 0};
    if (!PyArg_ParseTuple(args, "OO", &a, &b)) return NULL;
    const Py_buffer *values = take(&held, a, 1, "f", READ), *out = take(&held, b, 1, "i", WRITE);
    RUN(values->shape[0] <= INT32_MAX, found = top_k(values->buf, values->shape[0], out->buf, out->shape[0]))
    Py_XDECREF(release(&held));
    return PyErr_Occurred() ? NULL : PyLong_FromLong(found);
}

static PyObject *py_set_threads(PyObject *module, PyObject *args) {
    int count;
    if (!PyArg_ParseTuple(args, "i", &count)) return NULL;
    set_threads(count);
    return Py_NewRef(Py_None);
}

static PyObject *py_use_avx512(PyObject *module, PyObject *wanted) { return PyBool_FromLong(use_avx512(wanted == Py_True)); }

static PyMethodDef methods[] = {
    {"pack", py_pack, METH_VARARGS},     {"linear", py_linear, METH_VARARGS}, {"attend", py_attend, METH_VARARGS},
    {"norm", py_norm, METH_VARARGS},     {"rotate", py_rotate, METH_VARARGS}, {"gelu", py_gelu, METH_VARARGS},
    {"swiglu", py_swiglu, METH_VARARGS}, {"moments", py_moments, METH_O},     {"set_threads", py_set_threads, METH_VARARGS},
    {"geglu", py_geglu, METH_VARARGS},   {"exact_gelu", py_exact_gelu, METH_VARARGS},
    {"relu", py_relu, METH_VARARGS},     {"top_k", py_top_k, METH_VARARGS},   {"use_avx512", py_use_avx512, METH_O},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
#if defined(__x86_64__)
    const char *instructions = "AVX2";
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        return PyErr_Format(PyExc_ImportError, "this processor lacks AVX2");
    }
#else
    const char *instructions = "NEON";
#endif
    use_avx512(1);
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "INSTRUCTIONS", instructions) || PyModule_AddIntMacro(module, PANEL) ||
                   PyModule_AddIntMacro(module, HEAD_STEP) || PyModule_AddIntMacro(module, MAX_HEAD))) {
        Py_CLEAR(module);
    }
    return module;
}
