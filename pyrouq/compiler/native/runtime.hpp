// What generated kernels call. No headers are included, as parsing them would double build times.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define SIMD _Pragma("omp simd")
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
typedef long long i64;
typedef unsigned long long u64;

// The model's own products and sums are rounded one by one, as in torch. Ours may be fused.
#ifdef __clang__
#define FUSING __attribute__((noinline))
#else
#define FUSING __attribute__((noinline, optimize("fp-contract=fast")))
#endif

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

// ---- Elementwise functions. NaN goes through each, as it does in torch.

INLINE int bits(float x) { int i; __builtin_memcpy(&i, &x, 4); return i; }
INLINE float from_bits(int i) { float x; __builtin_memcpy(&x, &i, 4); return x; }

INLINE u64 bits(double x) { u64 i; __builtin_memcpy(&i, &x, 8); return i; }
INLINE double from_bits(u64 i) { double x; __builtin_memcpy(&x, &i, 8); return x; }

#if defined(__FMA__) || defined(__aarch64__)
INLINE float mad(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double mad(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
template <class T> INLINE T mad(T a, T b, T c) { return a * b + c; }
#endif
template <class T> INLINE T series(T, double last) { return T(last); }
template <class T, class... Rest> INLINE T series(T x, double first, double next, Rest... rest) {
    return mad(series(x, next, rest...), x, T(first));
}

// Given `?:`, a compiler makes a branch for each case that it can fold, and then cannot vectorise.
template <class T> INLINE T select(int c, T a, T b) { return c ? a : b; }
INLINE float select(int c, float a, float b) { return from_bits((bits(a) & -c) | (bits(b) & ~-c)); }
template <class T> INLINE T at_least(T x, T low) { return select(low > x, low, x); }
template <class T> INLINE T at_most(T x, T high) { return select(high < x, high, x); }
template <class T> INLINE T maximum(T a, T b) { return select((b > a) | (b != b), b, a); }
template <class T> INLINE T minimum(T a, T b) { return select((b < a) | (b != b), b, a); }
template <class T> INLINE T abs_(T x) { return x < 0 ? -x : x; }
INLINE float abs_(float x) { return __builtin_fabsf(x); }
INLINE double abs_(double x) { return __builtin_fabs(x); }
template <class T> INLINE T sign(T x) { return T(x > 0) - T(x < 0); }
template <class T> INLINE T square(T x) { return x * x; }
template <class T> INLINE T cube(T x) { return x * x * x; }
template <class T> INLINE int is_nan(T x) { return x != x; }

// Where torch would raise, the first fault is noted at the start of the scratch memory, and the
// kernel runs to its end without reaching outside an array.
enum Fault { INDEX_ERROR = 1, RUNTIME_ERROR, ZERO_DIVISION };
static __attribute__((noinline, cold)) void note(char* scratch, Fault kind, i64 index, i64 size) {
    i64* fault = (i64*)scratch;
    if (!fault[0]) fault[0] = kind, fault[1] = index, fault[2] = size;
}
INLINE void check_index(char* scratch, i64 i, i64 low, i64 n, Fault kind) {
    if (__builtin_expect(i < low || i >= n, 0)) note(scratch, kind, i, n);
}
INLINE void check_divisor(char* scratch, i64 d) { if (!d) note(scratch, ZERO_DIVISION, 0, 0); }
INLINE i64 wrap(i64 i, i64 n) { i += i < 0 ? n : 0; return u64(i) < u64(n) ? i : 0; }

#define DOUBLE(name) INLINE double name##_(double x) { return __builtin_##name(x); }
#define BOTH(name) DOUBLE(name) INLINE float name##_(float x) { return __builtin_##name##f(x); }
DOUBLE(exp) DOUBLE(log) DOUBLE(log1p) DOUBLE(tanh)
BOTH(sqrt) BOTH(expm1) BOTH(sin) BOTH(cos) BOTH(tan) BOTH(atan) BOTH(sinh) BOTH(cosh) BOTH(asinh)
BOTH(atanh) BOTH(erf) BOTH(erfc) BOTH(lgamma) BOTH(asin) BOTH(acos) BOTH(acosh) BOTH(log2) BOTH(log10)
BOTH(exp2) BOTH(floor) BOTH(ceil) BOTH(rint) BOTH(trunc)
#define WHOLE(name) template <class T> INLINE T name##_(T x) { return x; }
WHOLE(floor) WHOLE(ceil) WHOLE(rint) WHOLE(trunc)
#undef WHOLE
#define OF_TWO(name) INLINE double name##_(double x, double y) { return __builtin_##name(x, y); } \
    INLINE float name##_(float x, float y) { return __builtin_##name##f(x, y); }
OF_TWO(pow) OF_TWO(atan2) OF_TWO(fmod) OF_TWO(copysign)

template <class T> constexpr bool IS_WHOLE = T(0.5) == 0;
template <class T> INLINE T fmod_(T x, T y) { return y == 0 || y == -1 ? 0 : x % y; }
template <class T> INLINE T remainder_(T x, T y) {  // with the sign of y, as in Python
    T left = fmod_(x, y);
    return left != 0 && (y < 0) != (left < 0) ? left + y : left;
}
template <class T> INLINE T trunc_divide(T x, T y) {
    if constexpr (IS_WHOLE<T>) return y == 0 || y == -1 ? x * y : x / y;
    else return trunc_(x / y);
}
template <class T> INLINE T floor_divide(T x, T y) {  // from the remainder, so 1 // 0.1 is 9
    T left = fmod_(x, y), below = left != 0 && (y < 0) != (left < 0);
    if constexpr (IS_WHOLE<T>) return trunc_divide(x, y) - below;
    else {
        T near = (x - left) / y - below, down = floor_(near);
        return y == 0 ? x / y : near == 0 ? copysign_(T(0), x / y) : down + (near - down > T(.5));
    }
}
template <class T> INLINE T whole_power(T x, T n) {
    if (n < 0) return x == 1 || (x == -1 && n % 2) ? x : x == -1;
    u64 product = 1;
    for (u64 factor = x; n; n /= 2, factor *= factor) product *= n % 2 ? factor : 1;
    return product;
}

// Nets run in float32, and the C library's functions would stop their loops from being
// vectorised. These have no branches, and are right to a few units in the last place.

INLINE float exp_(float x) {  // x = n log 2 + r, and a Taylor series in r
    float c = at_most(at_least(x, -104.f), 89.f);
    float shifted = c * 1.442695041f + 12582912.f, n = shifted - 12582912.f;
    float r = mad(n, 2.12194440e-4f, mad(n, -0.693359375f, c));
    float p = series(r, 1, 1, .5, 1. / 6, 1. / 24, 1. / 120, 1. / 720);
    int k = bits(shifted) - bits(12582912.f), half = k >> 1;
    return p * from_bits((half + 127) << 23) * from_bits((k - half + 127) << 23);
}

INLINE float log_(float x) {  // x = 2^n m, and log m = 2 atanh((m - 1) / (m + 1))
    int tiny = x < 1.17549435e-38f, b = bits(select(tiny, x * 8388608.f, x));
    int n = (b - 0x3f3504f3) >> 23;
    float m = from_bits(b - n * 0x800000), s = (m - 1) / (m + 1), t = s * s;
    float log_m = s * series(t, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
    float y = mad(float(n - select(tiny, 23, 0)), 0.693147181f, log_m);
    return select((x > 0) & (x < INF), y, select(x == 0, -INF, select(x > 0, INF, NOT_A_NUMBER)));
}

INLINE float log1p_(float x) {  // the second term makes up for rounding 1 + x
    float u = 1 + x;
    return log_(u) + select((u > 0) & (u < 4), (x - (u - 1)) / u, 0.f);
}

INLINE float tanh_(float x) {  // a minimax rational fit on [-9, 9], relative error 2e-8
    float size = abs_(x), c = __builtin_copysignf(9.f < size ? 9.f : size, x), t = c * c;
    float p = series(t, 1, .1338398034, 3.498996155e-3, 2.066126384e-5, 1.341982365e-8);
    float q = series(t, 1, .4671730182, 2.589020667e-2, 3.2910385e-4, 7.804730091e-7);
    float y = abs_(c * p / q);  // Rounding can leave it on either side of 1.
    return __builtin_copysignf(select((y > 1) | (size > 9.1f), 1.f, y), x);
}

// The same in float64, for long arrays.

INLINE double blend(bool c, double a, double b) { return from_bits(bits(b) ^ ((bits(a) ^ bits(b)) & -u64(c))); }
constexpr double LOG_2_HIGH = 6.93147180369123816490e-01, LOG_2_LOW = 1.90821492927058770002e-10;
constexpr double ROUNDER = 6755399441055744.;  // Adding it leaves a whole number in the low bits.

INLINE double exp_wide(double x) {
    double c = blend(x < -746, -746, blend(x > 710, 710, x));
    double shifted = mad(c, 1.4426950408889634, ROUNDER), n = shifted - ROUNDER;
    double r = mad(n, -LOG_2_LOW, mad(n, -LOG_2_HIGH, c)), t = r * r;
    double even = series(t, .5, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
    double odd = series(t, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
    u64 half = bits(mad(n, .5, ROUNDER)), rest = bits(shifted) - half;
    double p = 1 + mad(t, mad(r, odd, even), r);
    return p * from_bits((half + 1023) << 52) * from_bits((rest + 1023) << 52);
}

INLINE double log_wide(double x) {
    bool tiny = x < 2.2250738585072014e-308;
    u64 b = bits(x * blend(tiny, 4503599627370496., 1)), raised = (b - 0x3fe6a09e667f3bcd + (1ULL << 62)) >> 52;
    double n = from_bits(bits(ROUNDER) | raised) - ROUNDER - blend(tiny, 1024 + 52, 1024);
    double f = from_bits(b - ((raised - 1024) << 52)) - 1, s = f / (2 + f), t = s * s;
    double tail = t * series(t, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21);
    double y = mad(n, LOG_2_HIGH, f + mad(s, tail - f, n * LOG_2_LOW));
    return blend(x > 0, blend(x < INF, y, INF), blend(x == 0, -INF, NOT_A_NUMBER));
}

INLINE double log1p_wide(double x) {
    double u = 1 + x;
    return log_wide(u) + blend(u > 0, blend(u < 4, (x - (u - 1)) / u, 0), 0);
}

template <class T> INLINE T xtimes(T x, T factor, T y) { return select((x == 0) & (y == y), T(0), x * factor); }
template <class T> INLINE T log_add_exp(T a, T b) {
    return a == b ? a + T(0.6931471805599453) : maximum(a, b) + log1p_(exp_(-abs_(a - b)));
}

static inline double digamma(double x) {  // recurrence up to 10, then the asymptotic series
    if (x < 0 && x == floor_(x)) return NOT_A_NUMBER;
    if (x < 0) return digamma(1 - x) - 3.141592653589793 / tan_(3.141592653589793 * (x - trunc_(x)));
    double below = 0;
    for (; x < 10; x += 1) below += 1 / x;
    double t = 1 / (x * x);
    double tail = t * series(-t, 1. / 12, 1. / 120, 1. / 252, 1. / 240, 1. / 132, 691. / 32760, 1. / 12);
    return log_(x) - .5 / x - tail - below;
}

static inline double erfcx(double x) {  // exp(x^2) erfc(x), which would overflow as it is written
    double t = .5 / (x * x), far = 1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t * (1 - 9 * t))));
    return x > 25 ? far / (x * 1.772453850905516) : exp_(x * x) * erfc_(x);
}

// ---- Vectors of W numbers, at any alignment.

template <class T, int W> struct Vector {
    typedef T type __attribute__((vector_size(W * sizeof(T)), aligned(sizeof(T)), may_alias));
};
template <class T> constexpr int LANES = VECTOR_BYTES / sizeof(T);

template <class T, int W> INLINE T add_lanes(typename Vector<T, W>::type v) {
    if constexpr (W == 2) return v[0] + v[1];
    else {
        typename Vector<T, W / 2>::type halves[2];
        __builtin_memcpy(halves, &v, sizeof v);
        return add_lanes<T, W / 2>(halves[0] + halves[1]);
    }
}

template <class T, int N> INLINE T sum_run(const T* p) {
    constexpr int W = LANES<T>, WHOLE = N / W, FOURS = WHOLE / 4 * 4;
    typedef typename Vector<T, W>::type V;
    V part[4] = {};
    for (int i = 0; i < FOURS; i += 4) UNROLL for (int j = 0; j < 4; j++) part[j] += ((V*)p)[i + j];
    for (int i = FOURS; i < WHOLE; i++) part[0] += ((V*)p)[i];
    T total = WHOLE ? add_lanes<T, W>((part[0] + part[1]) + (part[2] + part[3])) : 0;
    for (int i = WHOLE * W; i < N; i++) total += p[i];
    return total;
}

// Stable, with NaN as the largest number.
template <class T, int N, bool DESCENDING> static void insertion_sort(T* keys, i64* places) {
    for (int i = 1; i < N; i++)
        for (int j = i; j > 0; j--) {
            T low = keys[j - DESCENDING], high = keys[j - !DESCENDING];
            if (!(low < high || (is_nan(high) && !is_nan(low)))) break;
            keys[j - DESCENDING] = high, keys[j - !DESCENDING] = low;
            i64 place = places[j];
            places[j] = places[j - 1], places[j - 1] = place;
        }
}

#ifdef __clang__
#pragma clang fp contract(fast)
#endif

// ---- Matrix products C(M, N) = A(M, K) B(K, N), with C in row order.
// A tile of 4 x 3 vectors of C stays in registers while K runs.

// B's rows are contiguous: vectors run along N.
template <class T, int K, i64 AM, i64 AK, i64 BK, i64 CM, int R, int S, int W>
INLINE void outer_tile(const T* a, const T* b, T* c) {
    typedef typename Vector<T, W>::type V;
    V sums[R][S] = {};
    for (int k = 0; k < K; k++)
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int s = 0; s < S; s++) sums[r][s] += a[r * AM + k * AK] * ((V*)(b + k * BK))[s];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int s = 0; s < S; s++) ((V*)(c + r * CM))[s] = sums[r][s];
}

template <class T, int M, int N, int K, i64 AM, i64 AK, i64 BK, i64 CM = N, int S = 3, int W = LANES<T>>
static FUSING void outer_product(const T* a, const T* b, T* c) {
    constexpr int DONE = N / (S * W) * (S * W), FOURS = M / 4 * 4, LEFT = N - DONE;
    if constexpr (DONE > 0)
        for (int n = 0; n < DONE; n += S * W) {
            if constexpr (FOURS > 0)
                for (int m = 0; m < FOURS; m += 4)
                    outer_tile<T, K, AM, AK, BK, CM, 4, S, W>(a + m * AM, b + n, c + m * CM + n);
            if constexpr (M > FOURS)
                outer_tile<T, K, AM, AK, BK, CM, M - FOURS, S, W>(a + FOURS * AM, b + n, c + FOURS * CM + n);
        }
    if constexpr (LEFT >= W) outer_product<T, M, LEFT, K, AM, AK, BK, CM, LEFT / W, W>(a, b + DONE, c + DONE);
    else if constexpr (LEFT > 0) outer_product<T, M, LEFT, K, AM, AK, BK, CM, 1, W / 2>(a, b + DONE, c + DONE);
}

// A's rows and B's columns are contiguous: vectors run along K.
template <class T, int K, i64 AM, i64 BN, i64 CM, int R, int S>
INLINE void inner_tile(const T* a, const T* b, T* c) {
    constexpr int W = LANES<T>;
    typedef typename Vector<T, W>::type V;
    V sums[R][S] = {};
    for (int k = 0; k < K / W; k++)
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int s = 0; s < S; s++) sums[r][s] += ((V*)(a + r * AM))[k] * ((V*)(b + s * BN))[k];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int s = 0; s < S; s++) c[r * CM + s] = add_lanes<T, W>(sums[r][s]);
    for (int k = K / W * W; k < K; k++)
        for (int r = 0; r < R; r++) for (int s = 0; s < S; s++) c[r * CM + s] += a[r * AM + k] * b[s * BN + k];
}

template <class T, int M, int N, int K, i64 AM, i64 BN, i64 CM = N, int R = 4, int S = 2>
static FUSING void inner_product(const T* a, const T* b, T* c) {
    constexpr int ROWS = M / R * R, COLUMNS = N / S * S;
    if constexpr (ROWS > 0 && COLUMNS > 0)
        for (int m = 0; m < ROWS; m += R)
            for (int n = 0; n < COLUMNS; n += S)
                inner_tile<T, K, AM, BN, CM, R, S>(a + m * AM, b + n * BN, c + m * CM + n);
    if constexpr (ROWS > 0 && N > COLUMNS)
        inner_product<T, ROWS, N - COLUMNS, K, AM, BN, CM, R, N - COLUMNS>(a, b + COLUMNS * BN, c + COLUMNS);
    if constexpr (M > ROWS)
        inner_product<T, M - ROWS, N, K, AM, BN, CM, M - ROWS, 4>(a + ROWS * AM, b, c + ROWS * CM);
}

// ---- Triangular algebra, in place on matrices in row order.

// In R rows of C, and columns `from` to `to`: C[r, n] -= the sum over k of A[r, k] B[k, n].
// With LOWER, B is zero above its diagonal, and those terms are skipped.
template <class T, int N, int R, i64 AR, i64 AK, bool LOWER, int S = 3, int W = LANES<T>>
INLINE void subtract_product(const T* a, const T* b, T* c, int first, int last, int from, int to) {
    typedef typename Vector<T, W>::type V;
    for (; from + S * W <= to; from += S * W) {
        V sums[R][S];
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int s = 0; s < S; s++) sums[r][s] = ((V*)(c + r * N + from))[s];
        for (int k = LOWER && from > first ? from : first; k < last; k++)
            UNROLL for (int r = 0; r < R; r++)
                UNROLL for (int s = 0; s < S; s++) sums[r][s] -= a[r * AR + k * AK] * ((V*)(b + k * N + from))[s];
        UNROLL for (int r = 0; r < R; r++) UNROLL for (int s = 0; s < S; s++) ((V*)(c + r * N + from))[s] = sums[r][s];
    }
    if constexpr (S > 1) subtract_product<T, N, R, AR, AK, LOWER, 1, W>(a, b, c, first, last, from, to);
    else if constexpr (W > 1) subtract_product<T, N, R, AR, AK, LOWER, 1, 1>(a, b, c, first, last, from, to);
}

// Both routines take four rows at a time, and the last few one by one.
template <class T, int N, i64 AR, i64 AK, bool LOWER>
INLINE void subtract_products(int rows, const T* a, const T* b, T* c, int first, int last, int from, int to) {
    if (N >= 4 && rows == 4) subtract_product<T, N, 4, AR, AK, LOWER>(a, b, c, first, last, from, to);
    else if (N % 4) subtract_product<T, N, 1, AR, AK, LOWER, 1, 1>(a, b, c, first, last, from, to);
}
INLINE int rows_at(int i, int n) { return i + 4 <= n ? 4 : 1; }

// A matrix that is not positive definite gives NaN, which fails this chain's step alone.
template <class T, int N> static FUSING void cholesky(T* a) {
    for (int i = 0; i < N; i++)  // Builds the transpose, whose updates run along rows.
        for (int j = 0; j < i; j++) a[j * N + i] = a[i * N + j];
    for (int top = 0; top < N; top += rows_at(top, N)) {
        subtract_products<T, N, 1, N, false>(rows_at(top, N), a + top, a, a + top * N, 0, top, top, N);
        for (int j = top; j < top + rows_at(top, N); j++) {
            T* row = a + j * N;
            for (int k = top; k < j; k++) {
                T factor = a[k * N + j];
                SIMD for (int i = j; i < N; i++) row[i] -= factor * a[k * N + i];
            }
            T root = row[j] > 0 ? sqrt_(row[j]) : NOT_A_NUMBER, scale = 1 / root;
            SIMD for (int i = j; i < N; i++) row[i] *= scale;
            row[j] = root;
        }
    }
    for (int i = 0; i < N; i++)
        for (int j = 0; j < i; j++) { a[i * N + j] = a[j * N + i]; a[j * N + i] = 0; }
}

// The inverse of L L', as X' X for X the inverse of L.
template <class T, int N, i64 LI, i64 LJ> static FUSING void cholesky_inverse(const T* l, T* x, T* c) {
    SIMD for (int i = 0; i < N * N; i++) x[i] = c[i] = 0;
    for (int top = 0; top < N; top += rows_at(top, N)) {
        subtract_products<T, N, LI, LJ, true>(rows_at(top, N), l + top * LI, x, x + top * N, 0, top, 0, top);
        for (int i = top; i < top + rows_at(top, N); i++) {
            T* row = x + i * N;
            row[i] = 1;
            for (int k = top; k < i; k++) {
                T factor = l[i * LI + k * LJ];
                SIMD for (int j = 0; j <= k; j++) row[j] -= factor * x[k * N + j];
            }
            T scale = 1 / l[i * (LI + LJ)];
            SIMD for (int j = 0; j <= i; j++) row[j] *= scale;
        }
    }
    for (int top = 0; top < N; top += rows_at(top, N))
        subtract_products<T, N, 1, N, false>(rows_at(top, N), x + top, x, c + top * N, top, N, 0, top + rows_at(top, N));
    for (int i = 0; i < N; i++)
        for (int j = 0; j <= i; j++) c[i * N + j] = c[j * N + i] = -c[i * N + j];
}

// Overwrites the vector b with the solution of A x = b, reading A in the order that it is stored.
template <class T, int N, int, i64 AI, i64 AJ, bool UPPER, bool UNIT> static FUSING void solve_vector(const T* a, T* b) {
    for (int step = 0; step < N; step++) {
        int i = UPPER ? N - 1 - step : step;
        T known = 0;
        if constexpr (AJ <= AI) {
            _Pragma("omp simd reduction(+:known)")
            for (int j = UPPER ? i + 1 : 0; j < (UPPER ? N : i); j++) known += a[i * AI + j * AJ] * b[j];
        }
        T x = b[i] = (b[i] - known) / (UNIT ? 1 : a[i * (AI + AJ)]);
        if constexpr (AJ > AI) {
            SIMD for (int j = UPPER ? 0 : i + 1; j < (UPPER ? i : N); j++) b[j] -= a[j * AI + i * AJ] * x;
        }
    }
}

// Overwrites B(N, M) with the solution of A X = B.
template <class T, int N, int M, i64 AI, i64 AJ, bool UPPER, bool UNIT, int FIRST = 0, int S = 8, int W = LANES<T>>
static FUSING void solve_triangular(const T* a, T* b) {
    typedef typename Vector<T, W>::type V;
    constexpr int DONE = FIRST + (M - FIRST) / (S * W) * (S * W), LEFT = M - DONE;
    if constexpr (DONE > FIRST)
        for (int m = FIRST; m < DONE; m += S * W)
            for (int step = 0; step < N; step++) {
                int i = UPPER ? N - 1 - step : step;
                V x[S];
                UNROLL for (int s = 0; s < S; s++) x[s] = ((V*)(b + i * M + m))[s];
                for (int j = UPPER ? i + 1 : 0; j < (UPPER ? N : i); j++)
                    UNROLL for (int s = 0; s < S; s++) x[s] -= a[i * AI + j * AJ] * ((V*)(b + j * M + m))[s];
                T scale = UNIT ? 1 : 1 / a[i * (AI + AJ)];
                UNROLL for (int s = 0; s < S; s++) ((V*)(b + i * M + m))[s] = x[s] * scale;
            }
    if constexpr (LEFT >= W) solve_triangular<T, N, M, AI, AJ, UPPER, UNIT, DONE, LEFT / W, W>(a, b);
    else if constexpr (LEFT > 0) solve_triangular<T, N, M, AI, AJ, UPPER, UNIT, DONE, 1, W / 2>(a, b);
}

#ifdef __clang__
#pragma clang fp contract(off)
#endif

// ---- The entry points.

static void kernel(char* const* p, char* scratch, bool add);

// Arithmetic on subnormal numbers, which a saturated float32 unit's gradient soon is, can be ten
// times slower on x86. While this is in scope, such results are 0.
struct FlushToZero {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8000); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// Runs the kernel for each chain, adds up its results over blocks, and returns any fault.
// `call` is: chains, blocks, scratch, n, then (address, chain stride, block stride) for n tensors.
EXPORT int run(const i64* call) {
    const i64 n = call[3], *tensors = call + 4;
    char** p = (char**)__builtin_alloca(n * sizeof(char*));
    i64* fault = (i64*)call[2];
    *fault = 0;
    for (i64 chain = 0; chain < call[0]; chain++)
        for (i64 block = 0; block < call[1]; block++) {
            for (i64 i = 0; i < n; i++)
                p[i] = (char*)(tensors[3 * i] + chain * tensors[3 * i + 1] + block * tensors[3 * i + 2]);
            kernel(p, (char*)call[2], block > 0);
        }
    return *fault;
}

// A sampler written in another language calls these two, with no Python in between. `call` reads
// `z`, and writes `value` and `gradient`; the first and the last hold floats or else doubles.
struct Target { const i64* call; void *z, *gradient; double* value; i64 floats; volatile i64 draws; };

// Not 0 where the step must be rejected. After a fault all are, and the fault stays to be read.
EXPORT i64 log_density(u64 n, const double* z, double* gradient, double* value, Target* at) {
    for (u64 i = 0; i < n; i++)
        if (at->floats) ((float*)at->z)[i] = z[i];
        else ((double*)at->z)[i] = z[i];
    if (*(i64*)at->call[2] || run(at->call)) return 1;
    double zero_if_finite = (*value = *at->value) * 0;
    for (u64 i = 0; i < n; i++) {
        gradient[i] = at->floats ? ((float*)at->gradient)[i] : ((double*)at->gradient)[i];
        zero_if_finite += gradient[i] * 0;
    }
    return zero_if_finite != 0;
}

EXPORT i64 keep_draw(u64 n, u64, const double* z, double* kept, Target* at) {
    for (u64 i = 0; i < n; i++) kept[i] = z[i];
    at->draws = at->draws + 1;
    return 0;
}
