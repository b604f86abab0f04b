/* Decoding the outputs of classifiers and detectors. */
#include <math.h>

#include "kernels.h"

INLINE float read_stored_value(const Output *output, int index) {
    if (output->element_type == FLOAT32) return ((const float *)output->data)[index];
    if (output->element_type == INT8) return ((const int8_t *)output->data)[index];
    return ((const uint8_t *)output->data)[index];
}

INLINE float dequantize_value(const Output *output, int index) {
    return (read_stored_value(output, index) - output->zero_point) * output->scale;
}

INLINE double sigmoid(double logit) { return 1 / (1 + exp(-logit)); }

bool decode_scores(const Output *output, int label_count, int score_count, bool are_logits, double *scores) {
    for (int i = 0; i < score_count; i++) scores[i] = dequantize_value(output, i);
    double max_logit = -INFINITY;
    for (int i = 0; i < label_count; i++) max_logit = scores[i] > max_logit ? scores[i] : max_logit;
    double label_sum = 0;
    for (int i = 0; i < label_count; i++) {
        if (are_logits) scores[i] = exp(scores[i] - max_logit);
        label_sum += scores[i];
    }
    double other_sum = 0; /* Only to detect a value that is not finite. */
    for (int i = label_count; i < score_count; i++) {
        if (are_logits) scores[i] = sigmoid(scores[i]);
        other_sum += scores[i];
    }
    if (!(label_sum > 0 && isfinite(label_sum + other_sum))) return false;
    for (int i = 0; i < label_count; i++) scores[i] /= label_sum;
    return true;
}

void decode_named_scores(const Grid *grid, double *scores) {
    for (int i = 0; i < grid->named_count; i++) scores[i] = sigmoid(dequantize_value(&grid->output, CELL_VALUES + i));
}

INLINE int get_cell_offset(const Grid *grid, int row, int column) {
    int shift = grid->cells_per_axis - 1; /* cells_per_axis is 1 or 2. */
    int block = (row >> shift) * grid->columns + (column >> shift);
    int cell = (block * grid->cells_per_axis + (row & shift)) * grid->cells_per_axis + (column & shift);
    return cell * CELL_VALUES;
}

/* Of equal neighbours, which int8 makes common, the first in row-major order is the peak. */
VECTORIZED static void mark_peaks(const float *restrict logits, int row_stride, int count, float threshold,
                                  uint8_t *restrict peaks) {
    for (int i = 0; i < count; i++) {
        const float *logit = logits + i;
        const float *above = logit - row_stride, *below = logit + row_stride;
        peaks[i] = (*logit >= threshold) & (*logit > above[-1]) & (*logit > above[0]) & (*logit > above[1]) &
                   (*logit > logit[-1]) & (*logit >= logit[1]) & (*logit >= below[-1]) & (*logit >= below[0]) &
                   (*logit >= below[1]);
    }
}

/* The eye-to-mouth vector gives the roll. The eye and mouth lines refine it, and shrink to 0 in profile. */
static double compute_roll(const double *landmarks) {
    double down_x = landmarks[6] + landmarks[8] - landmarks[0] - landmarks[2];
    double down_y = landmarks[7] + landmarks[9] - landmarks[1] - landmarks[3];
    double right_x = landmarks[2] + landmarks[8] - landmarks[0] - landmarks[6];
    double right_y = landmarks[3] + landmarks[9] - landmarks[1] - landmarks[7];
    return atan2(right_y - down_x, right_x + down_y);
}

static Detection decode_cell(const Grid *grid, SamplingRegion region, int row, int column) {
    int start = get_cell_offset(grid, row, column);
    double geometry[CELL_VALUES];
    for (int i = 1; i < CELL_VALUES; i++) geometry[i] = dequantize_value(&grid->output, start + i) / GEOMETRY_GAIN;
    double width = grid->base_size * exp(geometry[3]), height = grid->base_size * exp(geometry[4]);
    double size = sqrt(width * height);
    double u = (column + 0.5 - grid->columns * grid->cells_per_axis / 2.0) * grid->cell_size + geometry[1] * size;
    double v = (row + 0.5 - grid->rows * grid->cells_per_axis / 2.0) * grid->cell_size + geometry[2] * size;
    double step_cos = region.step * cos(region.angle), step_sin = region.step * sin(region.angle);
    Detection face = {.score = sigmoid(dequantize_value(&grid->output, start)),
                      .x = region.x + step_cos * u - step_sin * v,
                      .y = region.y + step_sin * u + step_cos * v,
                      .width = width * region.step,
                      .height = height * region.step,
                      .size = size * region.step};
    for (int i = 0; i < 2 * LANDMARK_COUNT; i += 2) {
        face.landmarks[i] = face.x + size * (step_cos * geometry[5 + i] - step_sin * geometry[6 + i]);
        face.landmarks[i + 1] = face.y + size * (step_sin * geometry[5 + i] + step_cos * geometry[6 + i]);
    }
    face.angle = compute_roll(face.landmarks);
    return face;
}

int decode_grid(const Grid *grid, SamplingRegion region, double min_score, Detection *faces, int capacity) {
    const int rows = grid->rows * grid->cells_per_axis, columns = grid->columns * grid->cells_per_axis;
    const int row_stride = columns + 2;
    float logits[MAX_GRID_CELLS]; /* With a border of -INFINITY, so that every cell has eight neighbours. */
    uint8_t peaks[MAX_GRID_CELLS];
    for (int i = 0; i < (rows + 2) * row_stride; i++) logits[i] = -INFINITY;
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            logits[(row + 1) * row_stride + column + 1] =
                dequantize_value(&grid->output, get_cell_offset(grid, row, column));
    const float min_logit = (float)log(min_score / (1 - min_score));
    mark_peaks(logits + row_stride + 1, row_stride, rows * row_stride - 2, min_logit, peaks);
    int count = 0;
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns && count < capacity; column++)
            if (peaks[row * row_stride + column]) faces[count++] = decode_cell(grid, region, row, column);
    return count;
}
