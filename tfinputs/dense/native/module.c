/* tfinputs.dense._native: decodes boxes of JPEGs and resizes them, a batch at a time and without
 * the GIL. It trusts neither the files nor its caller. `compiled.py` describes the functions. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "common.h"
#include "header.h"
#include "huffman.h"
#include "pixels.h"
#include "decoder.h"
#include "resize.h"

enum { VERSION = 2, LONGEST = 1 << 24, MOST_KEPT = 4 << 20 };
enum { DECLINED, DONE, DONE_BY_NOTES };

static bool use_wide;

/* What a call works in. Fresh pages cost the kernel more than they take to fill, so it is kept
 * for the next call. The GIL guards the list. */
typedef struct Scratch {
  Decoder decoder;
  Buffer memory;
  struct Scratch *next;
} Scratch;

static Scratch *spare;

static Scratch *borrow(void) {
  Scratch *s = spare ? spare : calloc(1, sizeof *s);
  if (s) spare = s->next;
  else PyErr_NoMemory();
  return s;
}

static void give_back(Scratch *s) {
  if (!s) return;
  Decoder *d = &s->decoder;
  Buffer *all[] = {&s->memory,        &d->data_memory,  &d->restart_memory,
                   &d->block_memory, &d->plane_memory, &d->line_memory};
  for (int i = 0; i < 6; i++)
    if (all[i]->size > MOST_KEPT) free(all[i]->data), *all[i] = (Buffer){0};
  s->next = spare, spare = s;
}

typedef struct {
  Py_buffer *file, *notes;
  u64 key;
  Job job;
  const Jitter *jitter;
  const float *scale;  /* Without it, the box is written as bytes, in the corner of the result. */
  void *out;
  int height, width;
} Task;

static bool is_sound(const Task *t) {
  const Job *job = &t->job;
  const Box box = job->box;
  if (job->kind < JPEG || job->kind > (t->scale ? RESIZED : JPEG)) return false;
  if (LEAST(box.top, box.left) < 0 || LEAST(box.height, box.width) < 1) return false;
  if (MOST(MOST(box.top, box.left), MOST(box.height, box.width)) > LONGEST) return false;
  if (!t->scale) return box.height <= t->height && box.width <= t->width;
  for (int axis = 0; axis < 2; axis++)
    if (job->corner[axis] < 0 || job->corner[axis] > LONGEST ||
        job->corner[axis] + (axis ? t->width : t->height) > job->sides[axis])
      return false;
  return job->kind != PIXELS || (box.left + box.width <= job->stride &&
                                 3 * (int64_t)(box.top + box.height) * job->stride <= t->file->len);
}

INLINE int run_task(Scratch *s, const Task *t, bool wide) {
  Decoder *d = &s->decoder;
  const u8 *file = t->file->buf;
  const Box box = t->job.box;
  int result = DONE;
  if (!is_sound(t)) return DECLINED;
  if (t->job.kind == JPEG) {
    if (!open_file(d, file, t->file->len)) return DECLINED;
    if (use_notes(d, t->notes->buf, t->notes->len, t->key)) result = DONE_BY_NOTES;
    if (!decode(d, box, wide)) return DECLINED;
  }
  if (t->scale)
    return result * resize(d, file, file + t->file->len, &t->job, t->jitter, t->scale, t->out,
                           t->height, t->width, &s->memory, wide);
  u8 *line = reserve(&s->memory, 3 * box.width + SLACK);
  for (int y = 0; line && y < box.height; y++) {
    rgb_line(d, box, y, line, wide);
    memcpy((u8 *)t->out + 3 * (size_t)y * t->width, line, 3 * box.width);
  }
  return line ? result : DECLINED;
}

static int run(Scratch *s, const Task *t) { return run_task(s, t, false); }
static size_t make_notes(Decoder *d, u8 *notes, u64 key) { return scan(d, notes, key); }
#ifdef __x86_64__
WIDE int run_wide(Scratch *s, const Task *t) { return run_task(s, t, true); }
WIDE size_t make_notes_wide(Decoder *d, u8 *notes, u64 key) { return scan(d, notes, key); }
#endif

/* The memory of each item of a list, held while the GIL is not. */
typedef struct { Py_buffer *items; Py_ssize_t count; } Views;

static void release(Views *views) {
  while (views->count) PyBuffer_Release(&views->items[--views->count]);
  PyMem_Free(views->items);
}

static bool hold(PyObject *list, Views *views) {
  Py_ssize_t count = PyList_GET_SIZE(list);
  if (!(views->items = PyMem_Calloc(count + 1, sizeof(Py_buffer)))) return PyErr_NoMemory();
  for (; views->count < count; views->count++) {
    PyObject *item = PyList_GetItem(list, views->count);
    if (!item || PyObject_GetBuffer(item, &views->items[views->count], PyBUF_SIMPLE)) return false;
  }
  return true;
}

/* Raises unless an array has `count` items of `size` bytes, and is aligned for its numbers. */
static bool has(const Py_buffer *array, Py_ssize_t count, u64 size, int alignment) {
  u64 bytes;
  if (!__builtin_mul_overflow((u64)count, size, &bytes) && bytes == (u64)array->len &&
      (!bytes || (uintptr_t)array->buf % alignment == 0))
    return true;
  PyErr_SetString(PyExc_ValueError, "An array has the wrong size or alignment.");
  return false;
}

static PyObject *measure(PyObject *self, PyObject *arguments) {
  PyObject *list;
  Py_buffer sides;
  Views files = {0};
  if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &list, &sides)) return NULL;
  bool sound = hold(list, &files) && has(&sides, files.count, 8, 4);
  /* A header takes less time than it would to get the GIL back. */
  for (Py_ssize_t i = 0; sound && i < files.count; i++) {
    Header h;
    bool plain = read_header(files.items[i].buf, files.items[i].len, &h);
    ((i32 *)sides.buf)[2 * i] = plain ? h.height : 0;
    ((i32 *)sides.buf)[2 * i + 1] = plain ? h.width : 0;
  }
  release(&files), PyBuffer_Release(&sides);
  return sound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *checksums(PyObject *self, PyObject *arguments) {
  PyObject *list;
  Py_buffer keys;
  Views files = {0};
  if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &list, &keys)) return NULL;
  bool sound = hold(list, &files) && has(&keys, files.count, 8, 8);
  Py_BEGIN_ALLOW_THREADS
  for (Py_ssize_t i = 0; sound && i < files.count; i++)
    ((u64 *)keys.buf)[i] = checksum(files.items[i].buf, files.items[i].len, 0);
  Py_END_ALLOW_THREADS
  release(&files), PyBuffer_Release(&keys);
  return sound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *notes_of(PyObject *self, PyObject *argument) {
  Py_buffer file;
  if (PyObject_GetBuffer(argument, &file, PyBUF_SIMPLE)) return NULL;
  Scratch *s = borrow();
  Decoder *d = s ? &s->decoder : NULL;
  u8 *notes = malloc(NOTES_START + file.len / BYTES_PER_NOTE * sizeof(Note));
  Py_ssize_t size = 0;
  Py_BEGIN_ALLOW_THREADS
  if (d && notes && open_file(d, file.buf, file.len))
    size = PICK(use_wide, make_notes, d, notes, checksum(file.buf, file.len, 0));
  Py_END_ALLOW_THREADS
  PyObject *result = d && notes ? PyBytes_FromStringAndSize((char *)notes, size) : PyErr_NoMemory();
  give_back(s), free(notes), PyBuffer_Release(&file);
  return result;
}

static PyObject *render(PyObject *self, PyObject *arguments) {
  PyObject *file_list, *note_list;
  Py_buffer keys, jobs, jitters, scale, out, results;
  Views files = {0}, notes = {0};
  int height, width;
  if (!PyArg_ParseTuple(arguments, "O!O!y*y*y*y*w*(ii)w*", &PyList_Type, &file_list, &PyList_Type,
                        &note_list, &keys, &jobs, &jitters, &scale, &out, &height, &width, &results))
    return NULL;
  Py_ssize_t count = PyList_GET_SIZE(file_list);
  bool sized = LEAST(height, width) >= 0 && MOST(height, width) <= LONGEST;
  int value = scale.len ? sizeof(float) : 1;
  u64 image = sized ? (u64)height * width * 3 * value : 0;
  Scratch *s = NULL;
  bool sound = hold(file_list, &files) && hold(note_list, &notes) && has(&keys, count, 8, 8) &&
               has(&results, files.count, 1, 1) && has(&results, notes.count, 1, 1) &&
               has(&results, count, 1, 1) && has(&jobs, count, sizeof(Job), 4) &&
               has(&jitters, jitters.len ? count : 0, sizeof(Jitter), 4) &&
               has(&scale, scale.len ? 6 : 0, 4, 4) && has(&out, count, image, value) &&
               (s = borrow());
  Py_BEGIN_ALLOW_THREADS
  for (Py_ssize_t i = 0; sound && i < count; i++) {
    Task task = {&files.items[i], &notes.items[i], ((u64 *)keys.buf)[i], ((Job *)jobs.buf)[i],
                 jitters.len ? (Jitter *)jitters.buf + i : NULL, scale.len ? scale.buf : NULL,
                 (u8 *)out.buf + i * image, height, width};
    ((u8 *)results.buf)[i] = image ? PICK(use_wide, run, s, &task) : DECLINED;
  }
  Py_END_ALLOW_THREADS
  give_back(s), release(&files), release(&notes);
  Py_buffer *held[] = {&keys, &jobs, &jitters, &scale, &out, &results};
  for (int i = 0; i < 6; i++) PyBuffer_Release(held[i]);
  return sound ? Py_NewRef(Py_None) : NULL;
}

static bool can_go_wide(void) {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#else
  return false;
#endif
}

static PyObject *allow_avx2(PyObject *self, PyObject *allowed) {
  return PyBool_FromLong(use_wide = allowed == Py_True && can_go_wide());
}

static PyMethodDef functions[] = {
    {"measure", measure, METH_VARARGS, NULL},
    {"checksums", checksums, METH_VARARGS, NULL},
    {"notes_of", notes_of, METH_O, NULL},
    {"render", render, METH_VARARGS, NULL},
    {"allow_avx2", allow_avx2, METH_O, "For tests of the portable code. Returns whether it is used."},
    {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
  use_wide = can_go_wide();
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "VERSION", VERSION)) Py_CLEAR(module);
  return module;
}
