/* The module, and the bindings of the pixel kernels: validate every size, then run without the GIL. */
#include "binding.h"

#include <math.h>

/* Attribute names of `edgefer.Image`, interned once. */
static struct {
    PyObject *planes, *get_colour_planes, *encoding, *rotation_steps;
} attribute_names;

static bool read_plane(const Py_buffer *view, Plane *plane) {
    bool is_bgr = view->ndim == 3;
    const bool is_packed_bgr = is_bgr && view->shape[2] == 3 && view->strides[2] == 1;
    if (!require(has_format(view, "B") && (view->ndim == 2 || is_packed_bgr),
                 "a plane must be uint8, shaped (height, width) or packed (height, width, 3)"))
        return false;
    const Py_ssize_t height = view->shape[0], width = view->shape[1];
    const Py_ssize_t row_stride = view->strides[0], pixel_stride = view->strides[1];
    if (!require(width >= 2 && height >= 2 && width <= MAX_FRAME_SIZE && height <= MAX_FRAME_SIZE,
                 "a plane's width and height must be from 2 to 16384") ||
        !require(pixel_stride >= 1 && pixel_stride <= MAX_PIXEL_STRIDE && row_stride >= width &&
                     row_stride < INT32_MAX / height - MAX_FRAME_SIZE * 4,
                 "a plane's pixel stride must be from 1 to 4, and its row stride at least its width"))
        return false;
    *plane = (Plane){.data = view->buf,
                     .width = (int32_t)width,
                     .height = (int32_t)height,
                     .row_stride = (int32_t)row_stride,
                     .pixel_stride = (int32_t)pixel_stride,
                     .is_bgr = is_bgr};
    return true;
}

/* Read the planes of an `edgefer.Image` that a tensor with `channels` channels needs. */
static bool read_image(BufferSet *buffers, PyObject *object, int channels, Image *image) {
    PyObject *planes = channels == 1 ? PyObject_GetAttr(object, attribute_names.planes)
                                     : PyObject_CallMethodObjArgs(object, attribute_names.get_colour_planes, NULL);
    if (!planes) return false;
    const Py_ssize_t count = PyTuple_Check(planes) ? PyTuple_GET_SIZE(planes) : 0;
    bool valid = require(count == 1 || count == 3, "an image must have a tuple of one plane or three");
    image->count = channels == 1 ? 1 : (int)count;
    for (int index = 0; valid && index < image->count; index++) {
        Py_buffer *view = acquire_buffer(buffers, PyTuple_GET_ITEM(planes, index), PyBUF_STRIDES);
        valid = view && read_plane(view, &image->planes[index]);
    }
    Py_DECREF(planes);
    return valid;
}

/* Map `region` from the upright image to its stored pixels, so that a rotation tag costs no copy. */
static bool apply_rotation_tag(PyObject *object, const Plane *stored_plane, SamplingRegion *region) {
    PyObject *attribute = PyObject_GetAttr(object, attribute_names.rotation_steps);
    const long steps = attribute ? PyLong_AsLong(attribute) : -1;
    Py_XDECREF(attribute);
    if (PyErr_Occurred() || !require(steps >= 0 && steps < 4, "rotation_steps must be from 0 to 3")) return false;
    for (long remaining = steps; remaining; remaining--) {
        const double width = remaining % 2 ? stored_plane->height : stored_plane->width;
        *region = (SamplingRegion){region->y, width - region->x, region->step, region->angle};
    }
    region->angle -= steps * M_PI / 2;
    return true;
}

/* Acquire the buffer of `cache[image.encoding]`. */
static Py_buffer *acquire_coefficients(BufferSet *buffers, PyObject *cache, PyObject *image) {
    PyObject *encoding = PyObject_GetAttr(image, attribute_names.encoding);
    PyObject *coefficients = encoding ? PyObject_GetItem(cache, encoding) : NULL;
    Py_buffer *view = coefficients ? acquire_buffer(buffers, coefficients, PyBUF_C_CONTIGUOUS) : NULL;
    Py_XDECREF(encoding);
    Py_XDECREF(coefficients);
    return view;
}

static bool read_tensor(const Py_buffer *view, bool interleaved, Tensor *tensor) {
    if (!require(view->ndim == 3, "a tensor must have three dimensions")) return false;
    Py_ssize_t height = view->shape[!interleaved], width = view->shape[!interleaved + 1];
    Py_ssize_t channels = view->shape[interleaved ? 2 : 0];
    *tensor = (Tensor){.data = view->buf,
                       .width = (int)width,
                       .height = (int)height,
                       .channels = (int)channels,
                       .interleaved = interleaved};
    return require(width >= 1 && height >= 1 && width <= MAX_TENSOR_SIZE && height <= MAX_TENSOR_SIZE &&
                       (channels == 1 || channels == 3),
                   "a tensor must have 1 or 3 channels, and a width and height from 1 to 2048") &&
           read_element_type(view, &tensor->element_type);
}

/* The fields of `SamplerOptions` in sampler.py, in order. */
enum { OPTION_TAPS, OPTION_SINGLE_ROW, OPTION_MIN_RANGE, OPTION_CENTRE_STRETCH, OPTION_INTERLEAVED, OPTION_COUNT };

static PyObject *bind_sample(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    double options[OPTION_COUNT];
    SamplingRegion region;
    if (!require_argument_count(count, 6) || !read_numbers(args[0], OPTION_COUNT, options) ||
        !read_region(args[5], &region))
        return NULL;
    PyObject *coefficient_cache = args[1];
    PyObject *scratch_object = args[2];
    PyObject *tensor_object = args[3];
    PyObject *image_object = args[4];
    const double max_taps = options[OPTION_TAPS];
    const double stretch_min_range = options[OPTION_MIN_RANGE];
    const bool interleaved = options[OPTION_INTERLEAVED];
    const bool centre_stretch = options[OPTION_CENTRE_STRETCH];
    BufferSet buffers = {.count = 0};
    Image image;
    Tensor tensor;
    Py_buffer *coefficients, *scratch, *output;
    bool valid =
        (coefficients = acquire_coefficients(&buffers, coefficient_cache, image_object)) &&
        (scratch = acquire_buffer(&buffers, scratch_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) &&
        (output = acquire_buffer(&buffers, tensor_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) &&
        read_tensor(output, interleaved, &tensor) && read_image(&buffers, image_object, tensor.channels, &image) &&
        apply_rotation_tag(image_object, &image.planes[0], &region) &&
        require(has_format(coefficients, "f") && coefficients->len == 24 * tensor.channels,
                "coefficients must be six float32 values per channel") &&
        require(has_format(scratch, "i") && scratch->len >= 12 * tensor.width * tensor.height,
                "scratch must be three int32 values per pixel") &&
        require(max_taps >= 2 && max_taps <= MAX_TAPS, "max_taps must be 2 or 3") &&
        require(stretch_min_range >= 0 && stretch_min_range <= 255, "stretch_min_range must be from 0 to 255") &&
        require(!centre_stretch || tensor.channels == 1, "centre_stretch requires a grey tensor") &&
        require(
            region.step > 0 && isfinite(region.angle) &&
                fabs(region.x) + fabs(region.y) + region.step * (tensor.width + tensor.height) < MAX_SAMPLE_DISTANCE,
            "region must be finite, have a step above 0, and lie within 120000 pixels of the origin");
    if (valid) {
        const float *values = coefficients->buf;
        Conversion conversion = {.mix = values,
                                 .gain = values + 4 * tensor.channels,
                                 .bias = values + 5 * tensor.channels,
                                 .stretch_min_range = (int)stretch_min_range,
                                 .centre_stretch = centre_stretch};
        Taps taps = {.per_axis = (int)max_taps, .single_row = options[OPTION_SINGLE_ROW]};
        Py_BEGIN_ALLOW_THREADS
        sample_image(&image, region, taps, &conversion, scratch->buf, &tensor);
        Py_END_ALLOW_THREADS
    }
    release_buffers(&buffers);
    if (!valid) return NULL;
    Py_RETURN_NONE;
}

static bool validate_texture_buffers(const Py_buffer *grey, const Py_buffer *maps, const char *format) {
    return require(grey->ndim == 3 && has_format(grey, "B") && grey->shape[1] >= 2 && grey->shape[2] >= 2 &&
                       grey->shape[1] <= MAX_TENSOR_SIZE && grey->shape[2] <= MAX_TENSOR_SIZE,
                   "images must be uint8 with shape (count, height, width), and a width and height from 2 to 2048") &&
           require(has_format(maps, format) && maps->len == grey->len * maps->itemsize,
                   "maps must have one value of the kernel's type per pixel");
}

static PyObject *run_texture_kernel(PyObject *args, bool is_lbp) {
    PyObject *grey_object, *maps_object;
    int circular = 0;
    if (!PyArg_ParseTuple(args, is_lbp ? "OOp" : "OO", &grey_object, &maps_object, &circular)) return NULL;
    BufferSet buffers = {.count = 0};
    Py_buffer *grey, *maps;
    bool valid = (grey = acquire_buffer(&buffers, grey_object, PyBUF_C_CONTIGUOUS)) &&
                 (maps = acquire_buffer(&buffers, maps_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)) &&
                 validate_texture_buffers(grey, maps, is_lbp ? "B" : "f");
    if (valid) {
        const int height = (int)grey->shape[1], width = (int)grey->shape[2];
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t start = 0; start < grey->len; start += width * height)
            if (is_lbp)
                compute_lbp_map((uint8_t *)grey->buf + start, width, height, circular, (uint8_t *)maps->buf + start);
            else
                compute_hog_map((uint8_t *)grey->buf + start, width, height, (float *)maps->buf + start);
        Py_END_ALLOW_THREADS
    }
    release_buffers(&buffers);
    if (!valid) return NULL;
    Py_RETURN_NONE;
}

static PyObject *bind_lbp(PyObject *module, PyObject *args) { return run_texture_kernel(args, true); }
static PyObject *bind_hog(PyObject *module, PyObject *args) { return run_texture_kernel(args, false); }

#define FASTCALL(function) (PyCFunction)(void (*)(void)) function, METH_FASTCALL

static PyMethodDef methods[] = {
    {"sample_image", FASTCALL(bind_sample), "Crop, rotate, anti-alias, convert and quantize planes into a tensor."},
    {"decode_faces", FASTCALL(bind_decode_faces), "List the faces in a detector's output grid."},
    {"decode_scores", FASTCALL(bind_decode_scores), "Decode and smooth a classifier's output; empty if it is invalid."},
    {"measure_face", FASTCALL(bind_measure_face), "Compute a detection's box, visible fraction and head pose."},
    {"frame_face", FASTCALL(bind_frame_face), "Compute the region that frames a detection."},
    {"overlaps_any", FASTCALL(bind_overlaps_any), "Whether a detection is near any of the others."},
    {"is_in_bounds", FASTCALL(bind_is_in_bounds), "Whether a detection's centre and size fit an image."},
    {"compute_lbp", bind_lbp, METH_VARARGS, "Write the local binary patterns of grey images."},
    {"compute_hog", bind_hog, METH_VARARGS, "Write the oriented-gradient maps of grey images."},
    {NULL},
};

static struct PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                               .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    if (!(attribute_names.planes = PyUnicode_InternFromString("planes")) ||
        !(attribute_names.get_colour_planes = PyUnicode_InternFromString("get_colour_planes")) ||
        !(attribute_names.encoding = PyUnicode_InternFromString("encoding")) ||
        !(attribute_names.rotation_steps = PyUnicode_InternFromString("rotation_steps")))
        return NULL;
    PyObject *module = PyModule_Create(&module_definition);
    if (module &&
        (PyModule_AddIntMacro(module, MAX_FRAME_SIZE) < 0 || PyModule_AddIntMacro(module, CELL_VALUES) < 0 ||
         PyModule_AddIntMacro(module, GEOMETRY_GAIN) < 0 || PyModule_AddIntMacro(module, MAX_PIXEL_STRIDE) < 0))
        Py_CLEAR(module);
    return module;
}
