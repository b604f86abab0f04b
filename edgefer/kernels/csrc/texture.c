/* Local binary patterns (LBP) and histograms of oriented gradients (HOG). */
#include <math.h>
#include <string.h>

#include "kernels.h"

/* Bilinear weights, in millionths, of a diagonal point on the unit circle: each edge neighbour, and the corner. */
enum { NEIGHBOUR_WEIGHT = 207105, CORNER_WEIGHT = 500005 };

/* Return 1 if the diagonal sample is at least `centre`. */
INLINE uint8_t compare_diagonal(int centre, int neighbour, int other_neighbour, int corner, bool circular) {
    if (!circular) return corner >= centre;
    return NEIGHBOUR_WEIGHT * (neighbour + other_neighbour - 2 * centre) + CORNER_WEIGHT * (corner - centre) >= 0;
}

INLINE uint8_t compute_lbp_code(const uint8_t *above, const uint8_t *row, const uint8_t *below, int left, int x,
                                int right, bool circular) {
    const uint8_t centre = row[x];
    return compare_diagonal(centre, above[x], row[left], above[left], circular) << 7 | (above[x] >= centre) << 6 |
           compare_diagonal(centre, above[x], row[right], above[right], circular) << 5 | (row[right] >= centre) << 4 |
           compare_diagonal(centre, below[x], row[right], below[right], circular) << 3 | (below[x] >= centre) << 2 |
           compare_diagonal(centre, below[x], row[left], below[left], circular) << 1 | (row[left] >= centre);
}

INLINE void compute_lbp_rows(bool circular, const uint8_t *grey, int width, int height, uint8_t *restrict codes) {
    for (int y = 0; y < height; y++, codes += width) {
        const uint8_t *row = grey + y * width;
        const uint8_t *above = y ? row - width : row;
        const uint8_t *below = y + 1 < height ? row + width : row;
        codes[0] = compute_lbp_code(above, row, below, 0, 0, 1, circular);
        for (int x = 1; x < width - 1; x++) codes[x] = compute_lbp_code(above, row, below, x - 1, x, x + 1, circular);
        codes[width - 1] = compute_lbp_code(above, row, below, width - 2, width - 1, width - 1, circular);
    }
}

/* The constant arguments give each variant its own branch-free loop. */
VECTORIZED static void dispatch_lbp_rows(const uint8_t *grey, int width, int height, bool circular, uint8_t *codes) {
    if (circular)
        compute_lbp_rows(true, grey, width, height, codes);
    else
        compute_lbp_rows(false, grey, width, height, codes);
}

void compute_lbp_map(const uint8_t *grey, int width, int height, bool circular, uint8_t *codes) {
    dispatch_lbp_rows(grey, width, height, circular, codes);
}

/* The tangents of 20, 40, 60 and 80 degrees: the bins' edges, mirrored about the vertical. */
static const float BIN_EDGE_TANGENTS[HOG_BINS / 2] = {0.36397023f, 0.83909963f, 1.73205081f, 5.67128182f};

VECTORIZED static void compute_gradients(const uint8_t *above, const uint8_t *row, const uint8_t *below, int width,
                                         float *restrict magnitudes, int32_t *restrict bins) {
    float gradient_x[MAX_TENSOR_SIZE];
    gradient_x[0] = gradient_x[width - 1] = 0;
    for (int x = 1; x < width - 1; x++) gradient_x[x] = row[x + 1] - row[x - 1];
    for (int x = 0; x < width; x++) {
        float gradient_y = below[x] - above[x];
        int edges_exceeded = 0;
        for (int edge = 0; edge < HOG_BINS / 2; edge++)
            edges_exceeded += fabsf(gradient_y) > BIN_EDGE_TANGENTS[edge] * fabsf(gradient_x[x]);
        bins[x] = gradient_x[x] * gradient_y < 0 ? HOG_BINS - 1 - edges_exceeded : edges_exceeded;
        magnitudes[x] = sqrtf(gradient_x[x] * gradient_x[x] + gradient_y * gradient_y);
    }
}

void compute_hog_map(const uint8_t *grey, int width, int height, float *weights) {
    int32_t bins[HOG_CELL_SIZE][MAX_TENSOR_SIZE];
    float magnitudes[MAX_TENSOR_SIZE];
    float histograms[MAX_TENSOR_SIZE / HOG_CELL_SIZE][HOG_BINS];
    const int cell_count = (width + HOG_CELL_SIZE - 1) / HOG_CELL_SIZE;
    for (int top = 0; top < height; top += HOG_CELL_SIZE) {
        const int rows = height - top < HOG_CELL_SIZE ? height - top : HOG_CELL_SIZE;
        memset(histograms, 0, cell_count * sizeof *histograms);
        for (int v = 0; v < rows; v++) {
            const uint8_t *row = grey + (top + v) * width;
            const int neighbour_offset = top + v > 0 && top + v + 1 < height ? width : 0;
            compute_gradients(row - neighbour_offset, row, row + neighbour_offset, width, magnitudes, bins[v]);
            /* The inner loop steps from cell to cell, so that consecutive additions are independent. */
            for (int u = 0; u < HOG_CELL_SIZE; u++)
                for (int x = u; x < width; x += HOG_CELL_SIZE)
                    histograms[x / HOG_CELL_SIZE][bins[v][x]] += magnitudes[x];
        }
        for (int cell = 0; cell < cell_count; cell++) {
            float squared_norm = 1e-6f;
            for (int bin = 0; bin < HOG_BINS; bin++) squared_norm += histograms[cell][bin] * histograms[cell][bin];
            for (int bin = 0; bin < HOG_BINS; bin++) histograms[cell][bin] /= sqrtf(squared_norm);
        }
        for (int v = 0; v < rows; v++)
            for (int x = 0; x < width; x++) weights[(top + v) * width + x] = histograms[x / HOG_CELL_SIZE][bins[v][x]];
    }
}
