/* The bindings that build per-face results. Each is too short to gain from releasing the GIL. */
#include "binding.h"

enum { DETECTION_NUMBERS = 7 };

/* Store `item` in a new tuple, stealing its reference. On failure, release both and return NULL. */
static PyObject *set_item(PyObject *tuple, int index, PyObject *item) {
    if (tuple && item) {
        PyTuple_SET_ITEM(tuple, index, item);
        return tuple;
    }
    Py_XDECREF(tuple);
    Py_XDECREF(item);
    return NULL;
}

/* A tuple of `length` items whose first `count` are `values`. The caller sets the others. */
static PyObject *build_floats(const double *values, int count, int length) {
    PyObject *tuple = PyTuple_New(length);
    for (int i = 0; tuple && i < count; i++) tuple = set_item(tuple, i, PyFloat_FromDouble(values[i]));
    return tuple;
}

/* Equivalent to tuple.__new__(type, fields), which skips a NamedTuple's Python constructor. Steals `fields`. */
static PyObject *build_named_tuple(PyObject *type, PyObject *fields) {
    PyObject *args = set_item(PyTuple_New(1), 0, fields);
    PyObject *result = args ? PyTuple_Type.tp_new((PyTypeObject *)type, args, NULL) : NULL;
    Py_XDECREF(args);
    return result;
}

static bool require_tuple_type(PyObject *type) {
    return require(PyType_Check(type) && PyType_IsSubtype((PyTypeObject *)type, &PyTuple_Type),
                   "a result type must be a subclass of tuple");
}

static bool read_grid(const Py_buffer *view, Grid *grid) {
    if (!require(view->ndim == 3, "a grid must have three dimensions")) return false;
    const int cells_per_axis = view->shape[2] == 4 * CELL_VALUES ? 2 : 1;
    const Py_ssize_t named_count = view->shape[2] - cells_per_axis * cells_per_axis * CELL_VALUES;
    const bool is_single_cell = view->shape[0] == 1 && view->shape[1] == 1;
    if (!require(named_count >= 0 && named_count <= (is_single_cell ? MAX_NAMED_SCORES : 0),
                 "a grid must be shaped (rows, columns, 15 or 60), or (1, 1, 15 to 31)"))
        return false;
    if (!require(view->len &&
                     (view->shape[0] * cells_per_axis + 2) * (view->shape[1] * cells_per_axis + 2) <= MAX_GRID_CELLS,
                 "a grid must have from 1 to about 16,000 cells"))
        return false;
    grid->output.data = view->buf;
    grid->rows = (int)view->shape[0];
    grid->columns = (int)view->shape[1];
    grid->cells_per_axis = cells_per_axis;
    grid->named_count = (int)named_count;
    return read_element_type(view, &grid->output.element_type);
}

static PyObject *build_detection(PyObject *type, const Grid *grid, const Detection *face) {
    double named_scores[MAX_NAMED_SCORES];
    decode_named_scores(grid, named_scores);
    const double numbers[] = {face->score, face->x, face->y, face->width, face->height, face->angle, face->size};
    PyObject *landmarks = PyTuple_New(LANDMARK_COUNT);
    for (int i = 0; landmarks && i < LANDMARK_COUNT; i++)
        landmarks = set_item(landmarks, i, build_floats(face->landmarks + 2 * i, 2, 2));
    PyObject *fields = build_floats(numbers, DETECTION_NUMBERS, DETECTION_NUMBERS + 2);
    fields = set_item(fields, DETECTION_NUMBERS, landmarks);
    fields = set_item(fields, DETECTION_NUMBERS + 1, build_floats(named_scores, grid->named_count, grid->named_count));
    return build_named_tuple(type, fields);
}

static PyObject *build_detections(PyObject *type, const Grid *grid, const Detection *faces, int count) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *item = build_detection(type, grid, &faces[i]);
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *bind_decode_faces(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    double parameters[4], min_score;
    SamplingRegion region;
    if (!require_argument_count(count, 5) || !require_tuple_type(args[0]) || !read_numbers(args[1], 4, parameters) ||
        !read_region(args[3], &region) || !read_number(args[4], &min_score))
        return NULL;
    Grid grid = {.output = {.scale = (float)parameters[0], .zero_point = (float)parameters[1]},
                 .cell_size = (float)parameters[2],
                 .base_size = (float)parameters[3]};
    BufferSet buffers = {.count = 0};
    Py_buffer *values = acquire_buffer(&buffers, args[2], PyBUF_C_CONTIGUOUS);
    PyObject *result = NULL;
    if (values && read_grid(values, &grid)) {
        /* Peaks are never adjacent, so each 2x2 block of cells has at most one. */
        const int capacity =
            ((grid.rows * grid.cells_per_axis + 1) / 2) * ((grid.columns * grid.cells_per_axis + 1) / 2);
        Detection *faces = PyMem_New(Detection, capacity);
        if (faces) {
            const int face_count = decode_grid(&grid, region, min_score, faces, capacity);
            result = build_detections(args[0], &grid, faces, face_count);
        } else {
            PyErr_NoMemory();
        }
        PyMem_Free(faces);
    }
    release_buffers(&buffers);
    return result;
}

/* A list of `scores`, each moved by `weight` towards its value in `previous`, which may be empty. */
static PyObject *build_smoothed_scores(const double *scores, int count, PyObject *previous, double weight) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        double previous_score = scores[i];
        bool valid = i >= PyList_GET_SIZE(previous) || read_number(PyList_GET_ITEM(previous, i), &previous_score);
        PyObject *item = valid ? PyFloat_FromDouble(scores[i] + weight * (previous_score - scores[i])) : NULL;
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *bind_decode_scores(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    double parameters[5], weight;
    if (!require_argument_count(count, 4) || !read_numbers(args[0], 5, parameters) ||
        !require(PyList_Check(args[2]), "previous scores must be a list") || !read_number(args[3], &weight))
        return NULL;
    Output output = {.scale = (float)parameters[0], .zero_point = (float)parameters[1]};
    const double label_count = parameters[2], score_count = parameters[3];
    const bool are_logits = parameters[4];
    BufferSet buffers = {.count = 0};
    Py_buffer *values = acquire_buffer(&buffers, args[1], PyBUF_C_CONTIGUOUS);
    PyObject *list = NULL;
    if (values && read_element_type(values, &output.element_type) &&
        require(label_count >= 1 && label_count <= score_count && score_count <= values->len / values->itemsize,
                "output must contain a value for every score")) {
        double *scores = PyMem_New(double, (size_t)score_count);
        output.data = values->buf;
        if (scores) {
            const bool valid = decode_scores(&output, (int)label_count, (int)score_count, are_logits, scores);
            list = build_smoothed_scores(scores, valid ? (int)score_count : 0, args[2], weight);
        } else {
            PyErr_NoMemory();
        }
        PyMem_Free(scores);
    }
    release_buffers(&buffers);
    return list;
}

/* Read all but the landmarks. */
static bool read_detection(PyObject *object, Detection *face) {
    double *numbers[] = {&face->score, &face->x, &face->y, &face->width, &face->height, &face->angle, &face->size};
    if (!require(PyTuple_Check(object) && PyTuple_GET_SIZE(object) > DETECTION_NUMBERS, "a face must be a Detection"))
        return false;
    for (int i = 0; i < DETECTION_NUMBERS; i++)
        if (!read_number(PyTuple_GET_ITEM(object, i), numbers[i])) return false;
    return true;
}

/* `object` must have passed `read_detection`. */
static bool read_landmarks(PyObject *object, Detection *face, bool *has_landmarks) {
    PyObject *landmarks = PyTuple_GET_ITEM(object, DETECTION_NUMBERS);
    const Py_ssize_t count = PyTuple_Check(landmarks) ? PyTuple_GET_SIZE(landmarks) : -1;
    if (!require(count == 0 || count == LANDMARK_COUNT, "landmarks must be a tuple of 0 or 5 points")) return false;
    for (int i = 0; i < count; i++)
        if (!read_numbers(PyTuple_GET_ITEM(landmarks, i), 2, face->landmarks + 2 * i)) return false;
    *has_landmarks = count;
    return true;
}

PyObject *bind_measure_face(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Detection face;
    bool has_landmarks;
    double image_width, image_height, box[4], angles[3];
    if (!require_argument_count(count, 5) || !require_tuple_type(args[0]) || !require_tuple_type(args[1]) ||
        !read_detection(args[2], &face) || !read_landmarks(args[2], &face, &has_landmarks) ||
        !read_number(args[3], &image_width) || !read_number(args[4], &image_height))
        return NULL;
    const double fractions[] = {compute_box(&face, image_width, image_height, box),
                                has_landmarks ? compute_eye_span(&face) : INFINITY};
    PyObject *fields = set_item(build_floats(fractions, 2, 4), 2, build_floats(box, 4, 4));
    if (!fields) return NULL;
    PyObject *pose = Py_None;
    if (has_landmarks) {
        estimate_head_pose(&face, angles);
        pose = build_named_tuple(args[1], build_floats(angles, 3, 3));
    } else {
        Py_INCREF(pose);
    }
    return build_named_tuple(args[0], set_item(fields, 3, pose));
}

PyObject *bind_frame_face(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Detection face;
    double values[4];
    if (!require_argument_count(count, 2) || !read_numbers(args[0], 4, values) || !read_detection(args[1], &face))
        return NULL;
    const Framing framing = {
        .scale = values[0], .shift = values[1], .tensor_height = values[2], .min_angle = values[3]};
    const SamplingRegion region = frame_face(&face, framing);
    return build_floats((double[]){region.x, region.y, region.step, region.angle}, 4, 4);
}

PyObject *bind_overlaps_any(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Detection face, other;
    double max_distance;
    if (!require_argument_count(count, 3) || !read_number(args[0], &max_distance) || !read_detection(args[1], &face))
        return NULL;
    PyObject *others = PySequence_Tuple(args[2]);
    bool valid = others;
    bool overlaps = false;
    for (Py_ssize_t i = 0; valid && !overlaps && i < PyTuple_GET_SIZE(others); i++) {
        valid = read_detection(PyTuple_GET_ITEM(others, i), &other);
        overlaps = valid && are_overlapping(&face, &other, max_distance);
    }
    Py_XDECREF(others);
    return valid ? PyBool_FromLong(overlaps) : NULL;
}

PyObject *bind_is_in_bounds(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Detection face;
    double min_size, image_width, image_height;
    if (!require_argument_count(count, 4) || !read_detection(args[0], &face) || !read_number(args[1], &image_width) ||
        !read_number(args[2], &image_height) || !read_number(args[3], &min_size))
        return NULL;
    return PyBool_FromLong(is_in_bounds(&face, image_width, image_height, min_size));
}
