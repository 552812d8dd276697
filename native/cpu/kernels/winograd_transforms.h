/* The one-dimensional transforms of Winograd's minimal filtering, F(m, r), on whole vectors.
 *
 * With n = m + r - 1 interpolation points, the m outputs of a filter g on n inputs d are (Lavin and Gray, 2016)
 *
 *     y = A' [(G g) * (B' d)],   and the filter's gradient is   dg = G' [(A dy) * (B' d)].
 *
 * A evaluates a polynomial at the points. G does the same, and divides by Lagrange's denominators. A row of B' holds
 * the coefficients of the polynomial whose roots are the other points.
 *
 * The points are the first n - 1 of (0, a, -a, b, -b), and infinity. With a = 3/4 and b = 3/2 the rounding error of
 * F(4 x 4, 3 x 3) is a quarter of that with the usual 1 and 2, and the entries of A and B are still exact. Eight
 * points, which only one-dimensional tiles have, are 0, 1, 1/2 and 2 with both signs, and infinity.
 * The sizes are compile-time constants wherever these functions are used. */
#pragma once

enum { MAX_POINTS = 8, MAX_OUTPUTS = 4, MAX_TAPS = 5 }; /* the largest n, m and r of a WinogradForm */
enum { MAX_TILE_POINTS = 6 * 6 };

/* The rows of a tile, a filter or their points, which have `width` columns. */
INLINE int height(bool flat, int width) { return flat ? 1 : width; }

/* Finite point number `index` of n: zero, and then each magnitude with a plus and a minus. Four points use 1. */
INLINE float interpolation_point(int n, int index) {
    const float magnitude = index == 0  ? 0
                            : n == 8    ? (index < 3   ? 1
                                           : index < 5 ? 0.5f
                                                       : 2)
                            : n == 4    ? 1
                            : index < 3 ? 0.75f
                                        : 1.5f;
    return index % 2 ? magnitude : -magnitude;
}

/* sum + factor * x */
INLINE vec add_scaled(vec sum, float factor, vec x) {
    return factor == 1 ? sum + x : factor == -1 ? sum - x : mul_add(splat(factor), x, sum);
}

/* v = B' d on eight points. The row of a point p is (x + p) x times the factors x^2 - q^2 of the two other pairs. */
INLINE void transform_data_of_8(const vec *d, vec *v) {
    UNROLL for (int i = 1; i < 7; i += 2) {
        const float p = interpolation_point(8, i), q = interpolation_point(8, (i + 2) % 6),
                    s = interpolation_point(8, (i + 4) % 6);
#define OTHER_PAIRS(first) add_scaled(add_scaled(d[first + 4], -(q * q + s * s), d[first + 2]), q * q * s * s, d[first])
        const vec even = OTHER_PAIRS(2), odd = OTHER_PAIRS(1);
        v[i] = add_scaled(even, p, odd);
        v[i + 1] = add_scaled(even, -p, odd);
        if (i == 1) v[0] = add_scaled(even, -p * p, OTHER_PAIRS(0)), v[7] = add_scaled(OTHER_PAIRS(3), -p * p, odd);
#undef OTHER_PAIRS
    }
}

/* v = B' d */
INLINE void transform_data(int n, const vec *d, vec *v) {
    if (n == 8) return transform_data_of_8(d, v);
    const float a = interpolation_point(n, 1), b = interpolation_point(n, 3);
    const vec odd_a = add_scaled(d[3], -a * a, d[1]);
    vec even, odd; /* the rows of a and -a are even + a * odd and even - a * odd */
    if (n == 4) {
        even = d[2], odd = d[1];
        v[0] = add_scaled(d[2], -a * a, d[0]);
        v[3] = odd_a;
    } else if (n == 5) {
        even = add_scaled(d[3], -b, d[2]), odd = add_scaled(d[2], -b, d[1]);
        v[0] = add_scaled(odd_a, -b, add_scaled(d[2], -a * a, d[0]));
        v[3] = odd_a;
        v[4] = add_scaled(add_scaled(d[4], -a * a, d[2]), -b, odd_a);
    } else {
        const vec even_a = add_scaled(d[4], -a * a, d[2]);
        even = add_scaled(d[4], -b * b, d[2]), odd = add_scaled(d[3], -b * b, d[1]);
        v[0] = add_scaled(even_a, -b * b, add_scaled(d[2], -a * a, d[0]));
        v[3] = add_scaled(even_a, b, odd_a);
        v[4] = add_scaled(even_a, -b, odd_a);
        v[5] = add_scaled(add_scaled(d[5], -a * a, d[3]), -b * b, odd_a);
    }
    v[1] = add_scaled(even, a, odd);
    v[2] = add_scaled(even, -a, odd);
}

/* v = A c: the values of the polynomial with `count` coefficients c, from 2 on. */
INLINE void evaluate(int n, int count, const vec *c, vec *v) {
    v[0] = c[0];
    UNROLL for (int i = 1; i < n - 1; i += 2) {
        const float p = interpolation_point(n, i);
        vec even = c[(count - 1) / 2 * 2], odd = c[count / 2 * 2 - 1];
        UNROLL for (int k = count - 3; k >= 0; k--) {
            vec *sum = k % 2 ? &odd : &even;
            *sum = add_scaled(c[k], p * p, *sum);
        }
        v[i] = add_scaled(even, p, odd);
        if (i + 1 < n - 1) v[i + 1] = add_scaled(even, -p, odd);
    }
    v[n - 1] = c[count - 1];
}

/* c = A' v, the adjoint of `evaluate`. */
INLINE void evaluate_adjoint(int n, int count, const vec *v, vec *c) {
    c[0] = v[0];
    c[count - 1] = v[n - 1];
    UNROLL for (int i = 1; i < n - 1; i += 2) {
        const bool paired = i + 1 < n - 1;
        const vec even = paired ? v[i] + v[i + 1] : v[i], odd = paired ? v[i] - v[i + 1] : v[i];
        float power = 1;
        UNROLL for (int k = 0; k < count; k++) {
            const vec term = k % 2 ? odd : even;
            const bool is_first = i == 1 && k > 0 && k < count - 1;
            c[k] = is_first ? term * power : add_scaled(c[k], power, term);
            power *= interpolation_point(n, i);
        }
    }
}

/* Divides the value at each finite point by the product of its distances to the others. That turns A into G. */
INLINE void divide_by_denominators(int n, vec *v) {
    UNROLL for (int i = 0; i < n - 1; i++) {
        float denominator = 1;
        UNROLL for (int j = 0; j < n - 1; j++) denominator *=
            j == i ? 1 : interpolation_point(n, i) - interpolation_point(n, j);
        v[i] *= 1 / denominator;
    }
}

typedef enum { MATRIX_B_TRANSPOSED, MATRIX_A, MATRIX_A_TRANSPOSED, MATRIX_G, MATRIX_G_TRANSPOSED } TransformMatrix;

/* to = the matrix times `from`, which may be overwritten. The matrix's other side, besides n, is `count`. */
INLINE void apply_matrix(TransformMatrix matrix, int n, int count, vec *from, vec *to) {
    if (matrix == MATRIX_B_TRANSPOSED) transform_data(n, from, to);
    if (matrix == MATRIX_A || matrix == MATRIX_G) evaluate(n, count, from, to);
    if (matrix == MATRIX_G) divide_by_denominators(n, to);
    if (matrix == MATRIX_G_TRANSPOSED) divide_by_denominators(n, from);
    if (matrix == MATRIX_A_TRANSPOSED || matrix == MATRIX_G_TRANSPOSED) evaluate_adjoint(n, count, from, to);
}

/* A two-dimensional transform is a one-dimensional one of each row, and then of each column of the results. */
typedef vec Square[MAX_POINTS][MAX_POINTS];

/* to = the matrix times one column of a square with so many rows. A flat tile has no transform along its columns. */
INLINE void apply_to_column(bool flat, TransformMatrix matrix, int n, int count, Square square, int rows, int column,
                            vec *to) {
    if (flat) {
        to[0] = square[0][column];
        return;
    }
    vec from[MAX_POINTS];
    UNROLL for (int i = 0; i < rows; i++) from[i] = square[i][column];
    apply_matrix(matrix, n, count, from, to);
}

/* Finishes a transform towards a tile's points, and stores their values `stride` words apart, column by column. */
INLINE void store_points(bool flat, TransformMatrix matrix, int n, int count, Square rows, float *to, int64_t stride) {
    UNROLL for (int j = 0; j < n; j++) {
        vec column[MAX_POINTS];
        apply_to_column(flat, matrix, n, count, rows, count, j, column);
        UNROLL for (int i = 0; i < height(flat, n); i++) {
            store(to, column[i]);
            to += stride;
            __asm__("" : "+r"(to)); /* or else the compiler works out all the offsets beforehand, and spills them */
        }
    }
}

/* Starts a transform from a tile's points, as `store_points` orders them. Column i of `columns` then gives row i. */
INLINE void load_points(bool flat, TransformMatrix matrix, int n, int count, const vec *points, Square columns) {
    UNROLL for (int j = 0; j < n; j++) {
        vec column[MAX_POINTS];
        UNROLL for (int i = 0; i < height(flat, n); i++) column[i] = points[j * height(flat, n) + i];
        if (flat)
            columns[j][0] = column[0];
        else
            apply_matrix(matrix, n, count, column, columns[j]);
    }
}
