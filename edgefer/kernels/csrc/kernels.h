/* The per-frame kernels. They take pointers, sizes and strides, allocate nothing and use no Python API.
 * Each is plain C written for auto-vectorization, so one source serves SSE2, AVX2, AVX-512 and NEON. */
#ifndef EDGEFER_KERNELS_H
#define EDGEFER_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels unpack pixels from little-endian words."
#endif

/* x86-64 gets one copy per instruction set, chosen at load. Every 64-bit Arm CPU has NEON. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(EDGEFER_BASELINE_ONLY)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED __attribute__((noinline))
#endif
#define INLINE static inline __attribute__((always_inline))

enum {
    MAX_FRAME_SIZE = 16384,
    MAX_PIXEL_STRIDE = 4,
    MAX_TENSOR_SIZE = 2048,
    MAX_TAPS = 3,
    MAX_SAMPLE_DISTANCE = 120000, /* From the origin, in pixels. Beyond it, a fixed-point position overflows. */
    MAX_GRID_CELLS = 16384,
    HOG_CELL_SIZE = 8,
    HOG_BINS = 9,
    LANDMARK_COUNT = 5, /* Two eyes, the nose, two mouth corners; each pair starts at the left of the upright face. */
    CELL_VALUES = 15,   /* Logit, centre x and y, log width and height, five landmarks. */
    MAX_NAMED_SCORES = 16, /* Logits that may follow the cell of a one-cell grid. */
    GEOMETRY_GAIN = 16,    /* Detectors scale geometry up to the logit's range, so that both survive one int8 scale. */
};

typedef enum { FLOAT32, INT8, UINT8 } ElementType;

/* A tensor's position in the frame: its centre, frame pixels per tensor pixel, and clockwise rotation in radians. */
typedef struct {
    double x, y, step, angle;
} SamplingRegion;

typedef struct {
    const uint8_t *data;
    int32_t width, height, row_stride, pixel_stride;
    bool is_bgr; /* Three bytes per pixel, converted to luma. */
} Plane;

/* One plane; or three, of which the last two may be subsampled by 2 on either axis. */
typedef struct {
    Plane planes[3];
    int count;
} Image;

typedef struct {
    void *data;
    ElementType element_type;
    int width, height, channels;
    bool interleaved;
} Tensor;

typedef struct {
    const float *mix;         /* Per channel: a weight for each of three planes, and an offset, giving 0-255. */
    const float *gain, *bias; /* Per channel: from 0-255 to the tensor's stored values. */
    int stretch_min_range;    /* 0 disables the contrast stretch. */
    bool centre_stretch;      /* For one channel: clip levels that are far from those of the central third. */
} Conversion;

/* The maximum number of frame pixels that are averaged into one tensor pixel. */
typedef struct {
    int per_axis;
    bool single_row; /* For an unrotated region, use 4x1 taps instead of 2x2, which halves the memory read. */
} Taps;

/* Crop, rotate, anti-alias, convert and quantize. `scratch` holds 3 * width * height values. */
void sample_image(const Image *image, SamplingRegion region, Taps tap_limit, const Conversion *conversion,
                  int32_t *scratch, const Tensor *tensor);

/* A network's output. Each real value is (stored - zero_point) * scale. */
typedef struct {
    const void *data;
    ElementType element_type;
    float scale, zero_point;
} Output;

/* Write `score_count` scores: a distribution over the first `label_count`, then independent probabilities.
 * Returns false if the output is not finite, or if the labels' probabilities sum to 0. */
bool decode_scores(const Output *output, int label_count, int score_count, bool are_logits, double *scores);

/* A detector's output: `rows` x `columns` square blocks of cells, each cell of CELL_VALUES values. */
typedef struct {
    Output output;
    int rows, columns, cells_per_axis;
    int named_count; /* The logits after the cell. Only a one-cell grid has any. */
    float cell_size; /* In tensor pixels. */
    float base_size; /* The size, in tensor pixels, of a face whose log size is 0. */
} Grid;

typedef struct {
    double score, x, y, width, height, angle, size, landmarks[2 * LANDMARK_COUNT];
} Detection;

/* Write the local maxima that reach `min_score` to `faces`, in frame pixels. Returns their count. */
int decode_grid(const Grid *grid, SamplingRegion region, double min_score, Detection *faces, int capacity);

/* Write the sigmoid of each of the grid's `named_count` logits. */
void decode_named_scores(const Grid *grid, double *scores);

/* Write the x, y, width and height of the axis-aligned box of `face`, clipped to the image.
 * Returns the fraction of its area that is inside the image. */
double compute_box(const Detection *face, double image_width, double image_height, double *box);

typedef struct {
    double scale, shift; /* As `Framing` in manifest.py defines them. */
    double tensor_height;
    double min_angle; /* A smaller roll, in radians, is ignored. */
} Framing;

/* The upright region that frames `face` as a model expects. */
SamplingRegion frame_face(const Detection *face, Framing framing);

/* Whether the centres differ by less than `max_distance` times the larger width, on both axes. */
bool are_overlapping(const Detection *first, const Detection *second, double max_distance);

/* Whether the centre is inside the image, and the size is from `min_size` to twice the image's shorter side. */
bool is_in_bounds(const Detection *face, double image_width, double image_height, double min_size);

/* The distance between the eyes, as a fraction of the face's size. */
double compute_eye_span(const Detection *face);

/* Write yaw, pitch and roll in degrees, with the signs that `HeadPose` in geometry.py defines. */
void estimate_head_pose(const Detection *face, double *angles);

/* Texture maps of a contiguous grey image, from 2 to MAX_TENSOR_SIZE pixels on each axis; texture.py defines them. */
void compute_lbp_map(const uint8_t *grey, int width, int height, bool circular, uint8_t *codes);
void compute_hog_map(const uint8_t *grey, int width, int height, float *weights);

#endif
