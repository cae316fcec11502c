/* The Python binding of the core. It checks the arguments, releases the GIL and runs the loops.
 * _core.pyi has the signatures, and native.py is the only caller. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "core.h"

/* Raise this here and in native.py when a signature changes, so that a stale build is not used. */
#define INTERFACE_VERSION 2

static const size_t ITEMSIZES[ENCODING_COUNT] = {
    [FLOAT64] = 8, [FLOAT32] = 4, [FLOAT16] = 2, [BFLOAT16] = 2, [BYTE_TABLE] = 1, [INT16] = 2,
    [UINT16] = 2,  [INT32] = 4,   [UINT32] = 4,  [INT64] = 8,    [UINT64] = 8,
};

/* The loops that this processor can run, fastest first. They are listed once, at import. */
static const Loops *supported_loops[3];
static int supported_count;

static void list_supported_loops(void) {
    int count = 0;
#ifdef HAS_X86_VARIANTS
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        supported_loops[count++] = &avx512_loops;
    if (__builtin_cpu_supports("avx2")) supported_loops[count++] = &avx2_loops;
#endif
    supported_loops[count++] = &baseline_loops;
    supported_count = count;
}

static bool fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

/* An "O&" converter from the name of an instruction set to its loops. */
static int parse_loops(PyObject *name, void *loops) {
    for (int i = 0; i < supported_count && PyUnicode_Check(name); i++) {
        if (PyUnicode_CompareWithASCIIString(name, supported_loops[i]->name) == 0) {
            *(const Loops **)loops = supported_loops[i];
            return true;
        }
    }
    return fail("this processor lacks that instruction set");
}

/* An "O&" converter from a native.Format to the format of an Operand. */
static int parse_format(PyObject *format, void *target) {
    Operand *operand = target;
    const char *table;
    Py_ssize_t table_bytes;
    if (!PyArg_ParseTuple(format, "iiipy#", &operand->encoding, &operand->mantissa_bits,
                          &operand->min_exponent, &operand->has_sign_bit, &table, &table_bytes))
        return false;
    if (operand->encoding < 0 || operand->encoding >= ENCODING_COUNT)
        return fail("the encoding is unknown");
    if (operand->mantissa_bits > 52 || operand->min_exponent < -1022 || operand->min_exponent > 0)
        return fail("the format is not within float64");
    if (operand->encoding == BYTE_TABLE) {
        if ((size_t)table_bytes != sizeof operand->table) return fail("a table has 256 doubles");
        memcpy(operand->table, table, sizeof operand->table);
    }
    operand->itemsize = ITEMSIZES[operand->encoding];
    return true;
}

/* An "O&" converter from a tuple to a Rule. */
static int parse_rule(PyObject *fields, void *target) {
    Rule *rule = target;
    return PyArg_ParseTuple(fields, "idddi", &rule->kind, &rule->rtol, &rule->atol, &rule->max_ulps,
                            &rule->nan_policy);
}

static bool attach_data(Operand *operand, const Py_buffer *buffer) {
    operand->data = buffer->buf;
    operand->size = (size_t)buffer->len / operand->itemsize;
    return (size_t)buffer->len % operand->itemsize == 0 || fail("the last element is cut short");
}

static bool check_pair(const Operand *actual, const Operand *expected, const Rule *rule) {
    if (actual->size != expected->size) return fail("the arrays differ in length");
    if (rule->kind == RULE_BITS && actual->itemsize != expected->itemsize)
        return fail("only elements of one size can be compared by their bits");
    return true;
}

static double value_of(Sum sum) { return sum.rounded + sum.lost; }

static PyObject *value_figures_to_tuple(const ValueFigures *figures) {
    return Py_BuildValue("LLLLddddd", (long long)figures->finite, (long long)figures->zeros,
                         (long long)figures->nans, (long long)figures->first_nonfinite,
                         figures->low, figures->high, figures->pivot, value_of(figures->total),
                         value_of(figures->squares));
}

static PyObject *pair_figures_to_tuple(const PairFigures *figures) {
    return Py_BuildValue(
        "LLLLLiddddKdddd", (long long)figures->finite, (long long)figures->finite_mismatches,
        (long long)figures->nonfinite_mismatches, (long long)figures->first_nonfinite_mismatch,
        (long long)figures->worst, (int)figures->worst_is_tied, figures->worst_excess,
        figures->worst_error, figures->max_abs_error, figures->max_rel_error,
        (unsigned long long)figures->max_ulp_error, value_of(figures->actual_squares),
        value_of(figures->expected_squares), value_of(figures->error_squares),
        value_of(figures->product));
}

static PyObject *all_close(PyObject *Py_UNUSED(module), PyObject *args) {
    const Loops *loops;
    Py_buffer actual_data, expected_data;
    Operand actual, expected;
    Rule rule;
    if (!PyArg_ParseTuple(args, "O&y*O&y*O&O&", parse_loops, &loops, &actual_data, parse_format,
                          &actual, &expected_data, parse_format, &expected, parse_rule, &rule))
        return NULL;

    PyObject *result = NULL;
    if (attach_data(&actual, &actual_data) && attach_data(&expected, &expected_data) &&
        check_pair(&actual, &expected, &rule)) {
        Answer answer;
        Py_BEGIN_ALLOW_THREADS
        answer = loops->all_close(&actual, &expected, &rule);
        Py_END_ALLOW_THREADS
        result = answer == UNDECIDED ? Py_NewRef(Py_None) : PyBool_FromLong(answer == YES);
    }
    PyBuffer_Release(&actual_data);
    PyBuffer_Release(&expected_data);
    return result;
}

static PyObject *compare(PyObject *Py_UNUSED(module), PyObject *args) {
    const Loops *loops;
    Py_buffer actual_data, expected_data, marks;
    Operand actual, expected;
    Rule rule;
    if (!PyArg_ParseTuple(args, "O&y*O&y*O&O&w*", parse_loops, &loops, &actual_data, parse_format,
                          &actual, &expected_data, parse_format, &expected, parse_rule, &rule,
                          &marks))
        return NULL;

    PyObject *result = NULL;
    if (attach_data(&actual, &actual_data) && attach_data(&expected, &expected_data) &&
        check_pair(&actual, &expected, &rule) &&
        ((size_t)marks.len == actual.size || fail("there must be one mark for each element"))) {
        Comparison figures = {0};
        Answer answer;
        Py_BEGIN_ALLOW_THREADS
        answer = loops->compare(&actual, &expected, &rule, marks.buf, &figures);
        Py_END_ALLOW_THREADS
        result = answer == UNDECIDED
                     ? Py_NewRef(Py_None)
                     : Py_BuildValue("NNN", value_figures_to_tuple(&figures.actual),
                                     value_figures_to_tuple(&figures.expected),
                                     pair_figures_to_tuple(&figures.pair));
    }
    PyBuffer_Release(&actual_data);
    PyBuffer_Release(&expected_data);
    PyBuffer_Release(&marks);
    return result;
}

static PyObject *stats(PyObject *Py_UNUSED(module), PyObject *args) {
    const Loops *loops;
    Py_buffer data;
    Operand values;
    ValueFigures figures = {0};
    if (!PyArg_ParseTuple(args, "O&y*O&d", parse_loops, &loops, &data, parse_format, &values,
                          &figures.pivot))
        return NULL;

    PyObject *result = NULL;
    if (attach_data(&values, &data)) {
        Answer answer;
        Py_BEGIN_ALLOW_THREADS
        answer = loops->stats(&values, &figures);
        Py_END_ALLOW_THREADS
        result = answer == UNDECIDED ? Py_NewRef(Py_None) : value_figures_to_tuple(&figures);
    }
    PyBuffer_Release(&data);
    return result;
}

static bool check_matrix(const Py_buffer *source, const Py_buffer *target) {
    Py_ssize_t itemsize = source->itemsize;
    if (itemsize != 1 && itemsize != 2 && itemsize != 4 && itemsize != 8)
        return fail("an element must have 1, 2, 4 or 8 bytes");
    if (source->ndim != 2 || source->strides[0] != itemsize)
        return fail("the source must be a matrix with contiguous columns");
    return source->len == target->len || fail("the arrays differ in length");
}

static PyObject *transpose_into(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source_array, *result = NULL;
    Py_buffer source, target;
    if (!PyArg_ParseTuple(args, "Ow*", &source_array, &target)) return NULL;
    if (PyObject_GetBuffer(source_array, &source, PyBUF_STRIDES) == 0) {
        if (check_matrix(&source, &target)) {
            Matrix matrix = {source.buf, (size_t)source.shape[0], (size_t)source.shape[1],
                             (size_t)source.itemsize, source.strides[1]};
            Py_BEGIN_ALLOW_THREADS
            transpose(&matrix, target.buf);
            Py_END_ALLOW_THREADS
            result = Py_NewRef(Py_None);
        }
        PyBuffer_Release(&source);
    }
    PyBuffer_Release(&target);
    return result;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(supported_count);
    for (int i = 0; names != NULL && i < supported_count; i++) {
        PyObject *name = PyUnicode_FromString(supported_loops[i]->name);
        if (name == NULL || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"all_close", all_close, METH_VARARGS, "Return whether every pair of elements is close."},
    {"compare", compare, METH_VARARGS, "Mark the mismatches, and return the figures."},
    {"stats", stats, METH_VARARGS, "Return the figures of one array."},
    {"transpose", transpose_into, METH_VARARGS, "Copy a column-major matrix to row-major."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Return the usable ones, fastest first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "tensorprint.reduce._core",
    .m_doc = "The compiled loops of tensorprint.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__core(void) {
    list_supported_loops();
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL) return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (PyModule_AddIntConstant(module, "INTERFACE_VERSION", INTERFACE_VERSION) < 0)
        Py_CLEAR(module);
    return module;
}
