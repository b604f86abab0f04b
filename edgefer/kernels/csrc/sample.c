/* Sampling a region of an image into an input tensor. */
#include <math.h>
#include <string.h>

#include "kernels.h"

enum {
    POSITION_BITS = 14, /* Fixed-point positions select the same pixels on every CPU. */
    WEIGHT_BITS = 7,
    LEVEL_SCALE = 256,        /* Fixed-point steps per grey level, so that a dark crop still has detail to stretch. */
    CHUNK_SIZE = 768,         /* In tensor pixels. Their offsets and sums fit in the L1 cache. */
    PREFETCH_GROUP_SIZE = 16, /* A divisor of CHUNK_SIZE. */
    /* A new frame is not in the cache, so it is prefetched at this distance: in tensor pixels, or in bytes of rows. */
    PREFETCH_PIXELS = 96,
    PREFETCH_BYTES = 2000,
    CACHE_LINE_BYTES = 64,
    MIN_CENTRE_MARGIN = 16, /* Grey levels. */
    BLUE_RED_MASK = 0xFF00FF,
};

INLINE int32_t min_int(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t max_int(int32_t a, int32_t b) { return a > b ? a : b; }
INLINE int32_t clamp_int(int32_t value, int32_t low, int32_t high) { return min_int(max_int(value, low), high); }
INLINE int32_t to_fixed(double position) { return (int32_t)floor(position * (1 << POSITION_BITS) + 0.5); }
INLINE int32_t get_pixel_index(int32_t position, int32_t max_index) {
    return clamp_int(position >> POSITION_BITS, 0, max_index);
}
INLINE uint8_t average_bytes(uint8_t a, uint8_t b) { return (a + b + 1) >> 1; }

/* A tensor pixel averages a block of taps. The block is axis-aligned at any rotation, so each tap has a
 * constant byte offset from the first, and only the first tap's position is computed. */
typedef struct {
    int columns, rows;
    int spacing_x, spacing_y; /* In pixels of the plane. */
    int max_x, max_y;         /* Of the first tap. A block that would cross the plane's edge is moved inside. */
    bool interpolated;        /* Bilinear interpolation of 2x2 neighbours. */
} TapBlock;

/* The first tap of tensor pixel (u, v) has the x coordinate x + u * x_per_column + v * x_per_row; y likewise. */
typedef struct {
    double x, y, x_per_column, y_per_column, x_per_row, y_per_row;
} Lattice;

/* The first taps of a chunk of tensor pixels: in fixed point, then as byte offsets. */
typedef struct {
    int32_t x[CHUNK_SIZE + PREFETCH_PIXELS], y[CHUNK_SIZE + PREFETCH_PIXELS];
    int32_t offsets[CHUNK_SIZE + PREFETCH_PIXELS];
} Chunk;

/* A chunk spans rows, which keeps vector loops long. */
INLINE void compute_chunk_positions(const Plane *plane, const Lattice *lattice, TapBlock block, int width, int start,
                                    int count, Chunk *chunk) {
    const int32_t dx = to_fixed(lattice->x_per_column), dy = to_fixed(lattice->y_per_column);
    for (int filled = 0, v = start / width, u = start % width; filled < count; v++, u = 0) {
        const int length = min_int(width - u, count - filled);
        const int32_t x = to_fixed(lattice->x + v * lattice->x_per_row) + u * dx;
        const int32_t y = to_fixed(lattice->y + v * lattice->y_per_row) + u * dy;
        for (int i = 0; i < length; i++) {
            chunk->x[filled + i] = x + i * dx;
            chunk->y[filled + i] = y + i * dy;
        }
        filled += length;
    }
    const int32_t pixel_stride = plane->pixel_stride, row_stride = plane->row_stride;
    for (int i = 0; i < count; i++)
        chunk->offsets[i] = get_pixel_index(chunk->y[i], block.max_y) * row_stride +
                            get_pixel_index(chunk->x[i], block.max_x) * pixel_stride;
    for (int i = count; i < CHUNK_SIZE + PREFETCH_PIXELS; i++) chunk->offsets[i] = 0;
}

/* A BGR pixel is loaded as a 32-bit word. In a block's last column, it starts 1 byte earlier to stay in bounds. */
INLINE uint32_t load_pixel(const uint8_t *pixel, bool is_bgr, bool is_last_column) {
    if (!is_bgr) return *pixel;
    uint32_t word;
    memcpy(&word, pixel - is_last_column, sizeof word);
    return word >> 8 * is_last_column;
}

/* The luma, times LEVEL_SCALE, from a sum of loaded words and the sum of only their blue and red bytes. */
INLINE int32_t compute_level(uint32_t words, uint32_t blue_red_sums, bool is_bgr) {
    if (!is_bgr) return LEVEL_SCALE * words;
    return 29 * (blue_red_sums & 0xFFFF) + 150 * ((words - blue_red_sums) >> 8 & 0xFFFF) + 77 * (blue_red_sums >> 16);
}

INLINE void average_chunk(const Plane *plane, bool is_bgr, int taps, TapBlock block, const Chunk *chunk, int count,
                          int32_t *restrict sums) {
    const uint8_t *data = plane->data;
    const ptrdiff_t column_offset = block.spacing_x * plane->pixel_stride;
    const ptrdiff_t row_offset = (ptrdiff_t)block.spacing_y * plane->row_stride;
    uint32_t words[CHUNK_SIZE], blue_red_sums[CHUNK_SIZE];
    /* A prefetch among the taps would keep their loop scalar. Past `count`, the last group reads offset 0. */
    for (int start = 0; start < count; start += PREFETCH_GROUP_SIZE) {
        for (int i = start; i < start + PREFETCH_GROUP_SIZE; i++)
            for (int row = 0; row < taps; row++)
                __builtin_prefetch(data + chunk->offsets[i + PREFETCH_PIXELS] + row * row_offset);
        for (int i = start; i < start + PREFETCH_GROUP_SIZE; i++) {
            uint32_t word_sum = 0, blue_red_sum = 0;
            for (int row = 0; row < taps; row++)
                for (int column = 0; column < taps; column++) {
                    const uint8_t *tap = data + chunk->offsets[i] + row * row_offset + column * column_offset;
                    const uint32_t word = load_pixel(tap, is_bgr, column == taps - 1);
                    word_sum += word;
                    blue_red_sum += word & BLUE_RED_MASK;
                }
            words[i] = word_sum;
            blue_red_sums[i] = blue_red_sum;
        }
    }
    for (int i = 0; i < count; i++) sums[i] = compute_level(words[i], blue_red_sums[i], is_bgr);
}

/* The weight of the second of the two pixels around `position`. */
INLINE int32_t get_interpolation_weight(int32_t position, int32_t max_index) {
    const int32_t first = get_pixel_index(position, max_index) << WEIGHT_BITS;
    return clamp_int((position >> (POSITION_BITS - WEIGHT_BITS)) - first, 0, 1 << WEIGHT_BITS);
}

INLINE void interpolate_chunk(const Plane *plane, bool is_bgr, TapBlock block, const Chunk *chunk, int count,
                              int32_t *restrict sums) {
    const uint8_t *data = plane->data;
    const ptrdiff_t column_offset = plane->pixel_stride, row_offset = plane->row_stride;
    uint32_t words[4][CHUNK_SIZE];
    for (int i = 0; i < count; i++) {
        const uint8_t *first = data + chunk->offsets[i];
        __builtin_prefetch(data + chunk->offsets[i + PREFETCH_PIXELS] + (i & 1) * row_offset);
        for (int corner = 0; corner < 4; corner++)
            words[corner][i] =
                load_pixel(first + (corner & 1) * column_offset + (corner >> 1) * row_offset, is_bgr, corner & 1);
    }
    const int32_t unit_weight = 1 << WEIGHT_BITS;
    for (int i = 0; i < count; i++) {
        int32_t levels[4];
        for (int corner = 0; corner < 4; corner++)
            levels[corner] = compute_level(words[corner][i], words[corner][i] & BLUE_RED_MASK, is_bgr);
        const int32_t weight_x = get_interpolation_weight(chunk->x[i], block.max_x);
        const int32_t weight_y = get_interpolation_weight(chunk->y[i], block.max_y);
        const int32_t upper = levels[0] * unit_weight + (levels[1] - levels[0]) * weight_x;
        const int32_t lower = levels[2] * unit_weight + (levels[3] - levels[2]) * weight_x;
        sums[i] = upper * unit_weight + (lower - upper) * weight_y;
    }
}

/* The tap counts are constants, so that their loops unroll. */
INLINE void crop_chunk(const Plane *plane, bool is_bgr, TapBlock block, const Chunk *chunk, int count, int32_t *sums) {
    if (block.interpolated)
        interpolate_chunk(plane, is_bgr, block, chunk, count, sums);
    else if (block.columns == 2)
        average_chunk(plane, is_bgr, 2, block, chunk, count, sums);
    else
        average_chunk(plane, is_bgr, 3, block, chunk, count, sums);
}

VECTORIZED static void crop_plane(const Plane *plane, const Lattice *lattice, TapBlock block, int width, int height,
                                  int32_t *sums) {
    Chunk chunk;
    for (int start = 0; start < width * height; start += CHUNK_SIZE) {
        const int remaining = width * height - start;
        compute_chunk_positions(plane, lattice, block, width, start, min_int(CHUNK_SIZE + PREFETCH_PIXELS, remaining),
                                &chunk);
        if (plane->is_bgr)
            crop_chunk(plane, true, block, &chunk, min_int(CHUNK_SIZE, remaining), sums + start);
        else
            crop_chunk(plane, false, block, &chunk, min_int(CHUNK_SIZE, remaining), sums + start);
    }
}

INLINE const uint8_t *get_first_tap_row(const Plane *plane, const Lattice *lattice, TapBlock block, int v) {
    return plane->data +
           get_pixel_index(to_fixed(lattice->y + v * lattice->y_per_row), block.max_y) * plane->row_stride;
}

/* An unrotated region with four taps. Entire rows are averaged first, which leaves one load per tensor pixel. */
VECTORIZED static void reduce_plane(const Plane *plane, const Lattice *lattice, TapBlock block, int width, int height,
                                    int32_t *sums) {
    uint8_t means[MAX_FRAME_SIZE * MAX_PIXEL_STRIDE + sizeof(uint32_t)];
    int32_t offsets[MAX_TENSOR_SIZE];
    uint32_t words[MAX_TENSOR_SIZE];
    const bool is_bgr = plane->is_bgr;
    const ptrdiff_t column_offset = block.spacing_x * plane->pixel_stride;
    const ptrdiff_t row_offset = (ptrdiff_t)block.spacing_y * plane->row_stride;
    const ptrdiff_t second_pair_offset = block.rows == 1 ? 2 * column_offset : row_offset;
    const int32_t x = to_fixed(lattice->x), dx = to_fixed(lattice->x_per_column);
    const int32_t left = get_pixel_index(x, block.max_x) * plane->pixel_stride;
    for (int u = 0; u < width; u++) offsets[u] = get_pixel_index(x + u * dx, block.max_x) * plane->pixel_stride - left;
    const int byte_count = offsets[width - 1] + (is_bgr ? 3 : 1);
    const int prefetch_rows = 1 + PREFETCH_BYTES / byte_count;
    memset(means + byte_count, 0, sizeof(uint32_t));
    for (int v = 0, prefetched_row = 0; v < height; v++) {
        for (; prefetched_row < min_int(v + 1 + prefetch_rows, height); prefetched_row++) {
            const uint8_t *next = get_first_tap_row(plane, lattice, block, prefetched_row) + left;
            for (int tap = 0; tap < block.rows; tap++)
                for (int i = 0; i < byte_count + column_offset; i += CACHE_LINE_BYTES)
                    __builtin_prefetch(next + tap * row_offset + i);
        }
        const uint8_t *row = get_first_tap_row(plane, lattice, block, v) + left;
        for (int i = 0; i < byte_count; i++)
            means[i] =
                average_bytes(average_bytes(row[i], row[i + column_offset]),
                              average_bytes(row[i + second_pair_offset], row[i + second_pair_offset + column_offset]));
#pragma GCC unroll 8
        for (int u = 0; u < width; u++) memcpy(&words[u], means + offsets[u], sizeof *words);
        for (int u = 0; u < width; u++)
            sums[v * width + u] = compute_level(is_bgr ? words[u] : words[u] & 0xFF, words[u] & BLUE_RED_MASK, is_bgr);
    }
}

static int get_tap_spacing(double step, int taps, int size) {
    return taps == 1 ? 0 : clamp_int((int32_t)(step / taps + 0.5), 1, (size - 1) / (taps - 1));
}

/* Returns the total weight of the taps in each sum. */
static int sample_plane(const Plane *plane, const Plane *full_size_plane, SamplingRegion region, Taps tap_limit,
                        int width, int height, int32_t *sums) {
    const double scale_x = plane->width < full_size_plane->width ? 0.5 : 1;
    const double scale_y = plane->height < full_size_plane->height ? 0.5 : 1;
    const bool interpolated = region.step < 2; /* Interpolation then reads every pixel. */
    const int max_fitting_taps = min_int((int)(region.step + 0.5), min_int(plane->width, plane->height));
    TapBlock block = {.columns = interpolated ? 2 : min_int(tap_limit.per_axis, max_fitting_taps),
                      .interpolated = interpolated};
    block.rows = block.columns;
    const bool is_reduction = !interpolated && block.columns == 2 && region.angle == 0;
    if (is_reduction && tap_limit.single_row && max_fitting_taps >= 4) {
        block.columns = 4;
        block.rows = 1;
    }
    block.spacing_x = get_tap_spacing(scale_x * region.step, block.columns, plane->width);
    block.spacing_y = get_tap_spacing(scale_y * region.step, block.rows, plane->height);
    block.max_x = plane->width - 1 - (block.columns - 1) * block.spacing_x;
    block.max_y = plane->height - 1 - (block.rows - 1) * block.spacing_y;

    const double step_cos = region.step * cos(region.angle), step_sin = region.step * sin(region.angle);
    const double u = (width - 1) / 2.0, v = (height - 1) / 2.0;
    const Lattice lattice = {
        .x = scale_x * (region.x - step_cos * u + step_sin * v) - (block.columns - 1) * block.spacing_x / 2.0,
        .y = scale_y * (region.y - step_sin * u - step_cos * v) - (block.rows - 1) * block.spacing_y / 2.0,
        .x_per_column = scale_x * step_cos,
        .y_per_column = scale_y * step_sin,
        .x_per_row = scale_x * -step_sin,
        .y_per_row = scale_y * step_cos};
    if (is_reduction) {
        reduce_plane(plane, &lattice, block, width, height, sums);
        return 1;
    }
    crop_plane(plane, &lattice, block, width, height, sums);
    return interpolated ? 1 << 2 * WEIGHT_BITS : block.columns * block.rows;
}

/* Convert planes to channels in place, as levels from 0 to 255 * LEVEL_SCALE, and write their range. */
INLINE void mix_planes(int planes, int channels, const float *mix, const int *weights, int32_t *values, int size,
                       int32_t *min_level, int32_t *max_level) {
    float factors[3][4];
    for (int c = 0; c < channels; c++) {
        for (int p = 0; p < planes; p++) factors[c][p] = mix[4 * c + p] / weights[p];
        factors[c][3] = mix[4 * c + 3] * LEVEL_SCALE + 0.5f;
    }
    int32_t *restrict plane_values[3] = {values, values + size, values + 2 * size};
    int32_t low = INT32_MAX, high = 0;
#pragma GCC ivdep
    for (int i = 0; i < size; i++) {
        float sums[3];
        for (int p = 0; p < planes; p++) sums[p] = (float)plane_values[p][i];
        for (int c = 0; c < channels; c++) {
            float mixed = factors[c][3];
            for (int p = 0; p < planes; p++) mixed += factors[c][p] * sums[p];
            int32_t level = clamp_int((int32_t)mixed, 0, 255 * LEVEL_SCALE);
            plane_values[c][i] = level;
            low = min_int(low, level);
            high = max_int(high, level);
        }
    }
    *min_level = low;
    *max_level = high;
}

INLINE void store_levels(ElementType element_type, int stride, const int32_t *restrict levels, float gain, float bias,
                         void *restrict data, int start, int size) {
    /* Bytes are rounded as unsigned, where truncation is the floor; flipping the top bit makes them signed. */
    const int sign_bit = element_type == INT8 ? 128 : 0;
    if (element_type == FLOAT32)
        for (int i = 0; i < size; i++) ((float *)data)[start + i * stride] = levels[i] * gain + bias;
    else
        for (int i = 0; i < size; i++)
            ((uint8_t *)data)[start + i * stride] =
                clamp_int((int32_t)(levels[i] * gain + (bias + sign_bit + 0.5f)), 0, 255) ^ sign_bit;
}

/* Narrow `low` to `high` to the central third's range, extended by its own width on each side, and clip `levels`.
 * A bright window behind a dark head then no longer dominates the range. */
INLINE void clip_to_centre(int32_t *restrict levels, int width, int height, int32_t *low, int32_t *high) {
    int32_t centre_low = INT32_MAX, centre_high = 0;
    for (int row = height / 3; row < height - height / 3; row++)
        for (int column = width / 3; column < width - width / 3; column++) {
            centre_low = min_int(centre_low, levels[row * width + column]);
            centre_high = max_int(centre_high, levels[row * width + column]);
        }
    const int32_t margin = max_int(centre_high - centre_low, MIN_CENTRE_MARGIN * LEVEL_SCALE);
    const int32_t new_low = max_int(*low, centre_low - margin), new_high = min_int(*high, centre_high + margin);
    if (new_low == *low && new_high == *high) return;
    for (int i = 0; i < width * height; i++) levels[i] = clamp_int(levels[i], new_low, new_high);
    *low = new_low;
    *high = new_high;
}

VECTORIZED static void convert_to_tensor(int planes, const int *weights, const Conversion *conversion, int32_t *values,
                                         const Tensor *tensor) {
    const int size = tensor->width * tensor->height;
    int32_t low, high;
    if (tensor->channels == 1)
        mix_planes(1, 1, conversion->mix, weights, values, size, &low, &high);
    else if (planes == 1)
        mix_planes(1, 3, conversion->mix, weights, values, size, &low, &high);
    else
        mix_planes(3, 3, conversion->mix, weights, values, size, &low, &high);

    if (conversion->centre_stretch) clip_to_centre(values, tensor->width, tensor->height, &low, &high);

    float stretch = 1.0f / LEVEL_SCALE, offset = 0;
    if (conversion->stretch_min_range) {
        stretch = 255.0f / max_int(high - low, conversion->stretch_min_range * LEVEL_SCALE);
        offset = 127.5f - stretch * (low + high) / 2;
    }
    for (int c = 0; c < tensor->channels; c++) {
        float gain = stretch * conversion->gain[c];
        float bias = offset * conversion->gain[c] + conversion->bias[c];
        if (tensor->interleaved && tensor->channels == 3)
            store_levels(tensor->element_type, 3, values + c * size, gain, bias, tensor->data, c, size);
        else
            store_levels(tensor->element_type, 1, values + c * size, gain, bias, tensor->data, c * size, size);
    }
}

void sample_image(const Image *image, SamplingRegion region, Taps tap_limit, const Conversion *conversion,
                  int32_t *scratch, const Tensor *tensor) {
    int weights[3];
    for (int p = 0; p < image->count; p++)
        weights[p] = sample_plane(&image->planes[p], &image->planes[0], region, tap_limit, tensor->width,
                                  tensor->height, scratch + p * tensor->width * tensor->height);
    convert_to_tensor(image->count, weights, conversion, scratch, tensor);
}
