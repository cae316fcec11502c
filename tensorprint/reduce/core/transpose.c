/* Copying a matrix whose columns are contiguous into row-major order. */

#include <string.h>

#include "core.h"

/* With a power-of-two stride, all the elements of a row compete for one set of the cache. So whole
 * cache lines are copied to a small square tile first, and the tile is then read across. */
#define LINE_BYTES 64

static inline void transpose_tile(const unsigned char *source, ptrdiff_t column_stride,
                                  unsigned char *target, size_t row_bytes, size_t itemsize) {
    size_t side = LINE_BYTES / itemsize;
    unsigned char tile[LINE_BYTES][LINE_BYTES];
    for (size_t column = 0; column < side; column++)
        memcpy(tile[column], source + (ptrdiff_t)column * column_stride, LINE_BYTES);
    for (size_t row = 0; row < side; row++)
        for (size_t column = 0; column < side; column++)
            memcpy(target + row * row_bytes + column * itemsize, &tile[column][row * itemsize],
                   itemsize);
}

static inline void transpose_items(const Matrix *matrix, unsigned char *target, size_t itemsize) {
    size_t side = LINE_BYTES / itemsize, rows = matrix->rows, columns = matrix->columns;
    size_t tiled_rows = rows - rows % side, tiled_columns = columns - columns % side;
    size_t row_bytes = columns * itemsize;
    ptrdiff_t stride = matrix->column_stride;
    for (size_t column = 0; column < tiled_columns; column += side) {
        for (size_t row = 0; row < tiled_rows; row += side) {
            const unsigned char *corner = matrix->data + (ptrdiff_t)column * stride + row * itemsize;
            for (size_t ahead = side; ahead < 2 * side && column + ahead < columns; ahead++)
                PREFETCH(corner + (ptrdiff_t)ahead * stride);
            transpose_tile(corner, stride, target + row * row_bytes + column * itemsize, row_bytes,
                           itemsize);
        }
    }
    /* The last rows and columns, which fill no tile. */
    for (size_t row = 0; row < rows; row++)
        for (size_t column = row < tiled_rows ? tiled_columns : 0; column < columns; column++)
            memcpy(target + row * row_bytes + column * itemsize,
                   matrix->data + (ptrdiff_t)column * stride + row * itemsize, itemsize);
}

void transpose(const Matrix *matrix, unsigned char *target) {
    /* With a constant size, each memcpy becomes one move. */
    switch (matrix->itemsize) {
    case 1: transpose_items(matrix, target, 1); break;
    case 2: transpose_items(matrix, target, 2); break;
    case 4: transpose_items(matrix, target, 4); break;
    default: transpose_items(matrix, target, 8);
    }
}
