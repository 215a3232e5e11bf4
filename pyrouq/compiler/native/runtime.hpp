// What generated kernels call. No headers are included, as parsing them would double build times.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define SIMD _Pragma("omp simd")
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
typedef long long i64;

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

// Given `?:`, a compiler makes a branch for each case that it can fold, and then cannot vectorise.
template <class T> INLINE T select(int c, T a, T b) { return c ? a : b; }
INLINE float select(int c, float a, float b) { return from_bits((bits(a) & -c) | (bits(b) & ~-c)); }
template <class T> INLINE T at_least(T x, T low) { return select(low > x, low, x); }
template <class T> INLINE T at_most(T x, T high) { return select(high < x, high, x); }
template <class T> INLINE T maximum(T a, T b) { return select((b > a) | (b != b), b, a); }
template <class T> INLINE T minimum(T a, T b) { return select((b < a) | (b != b), b, a); }
template <class T> INLINE T abs_(T x) { return x < 0 ? -x : x; }
INLINE float abs_(float x) { return __builtin_fabsf(x); }
template <class T> INLINE T sign(T x) { return T(x > 0) - T(x < 0); }
template <class T> INLINE T square(T x) { return x * x; }
template <class T> INLINE T cube(T x) { return x * x * x; }
template <class T> INLINE int is_nan(T x) { return x != x; }
// A diverging sampler can compute any index, and must not reach outside the array.
INLINE i64 wrap(i64 i, i64 n) { return at_most(at_least(i < 0 ? i + n : i, 0LL), n - 1); }

#define DOUBLE(name) INLINE double name##_(double x) { return __builtin_##name(x); }
#define BOTH(name) DOUBLE(name) INLINE float name##_(float x) { return __builtin_##name##f(x); }
DOUBLE(exp) DOUBLE(log) DOUBLE(log1p) DOUBLE(tanh)
BOTH(sqrt) BOTH(expm1) BOTH(sin) BOTH(cos) BOTH(tan) BOTH(atan) BOTH(sinh) BOTH(cosh) BOTH(asinh)
BOTH(atanh) BOTH(erf) BOTH(erfc) BOTH(lgamma) BOTH(floor) BOTH(ceil) BOTH(rint)
INLINE double pow_(double x, double y) { return __builtin_pow(x, y); }
INLINE float pow_(float x, float y) { return __builtin_powf(x, y); }

// Nets run in float32, and the C library's functions would stop their loops from being
// vectorised. These have no branches, and are right to a few units in the last place.

INLINE float exp_(float x) {  // x = n log 2 + r, and a Taylor series in r
    float c = at_most(at_least(x, -104.f), 89.f);
    float shifted = c * 1.442695041f + 12582912.f, n = shifted - 12582912.f;
    float r = c - n * 0.693359375f + n * 2.12194440e-4f;
    float p = 1 + r * (1 + r * (.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r / 720.f)))));
    int k = bits(shifted) - bits(12582912.f), half = k >> 1;
    return p * from_bits((half + 127) << 23) * from_bits((k - half + 127) << 23);
}

INLINE float log_(float x) {  // x = 2^n m, and log m = 2 atanh((m - 1) / (m + 1))
    int tiny = x < 1.17549435e-38f, b = bits(select(tiny, x * 8388608.f, x));
    int n = (b - 0x3f3504f3) >> 23;
    float m = from_bits(b - n * 0x800000), s = (m - 1) / (m + 1), t = s * s;
    float series = 2 * s * (1 + t * (1 / 3.f + t * (.2f + t * (1 / 7.f + t * (1 / 9.f)))));
    float y = series + float(n - select(tiny, 23, 0)) * 0.693147181f;
    return select((x > 0) & (x < INF), y, select(x == 0, -INF, select(x > 0, INF, NOT_A_NUMBER)));
}

INLINE float log1p_(float x) {  // the second term makes up for rounding 1 + x
    float u = 1 + x;
    return log_(u) + select((u > 0) & (u < 4), (x - (u - 1)) / u, 0.f);
}

INLINE float tanh_(float x) {  // a minimax rational fit on [-9, 9], relative error 2e-8
    float size = abs_(x), c = __builtin_copysignf(9.f < size ? 9.f : size, x), t = c * c;
    float p = 1 + t * (.1338398034f + t * (3.498996155e-3f + t * (2.066126384e-5f + t * 1.341982365e-8f)));
    float q = 1 + t * (.4671730182f + t * (2.589020667e-2f + t * (3.2910385e-4f + t * 7.804730091e-7f)));
    return c * p / q;
}

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp_(-x)); }
template <class T> INLINE T softplus(T x) { return at_least(x, T(0)) + log1p_(exp_(-abs_(x))); }
template <class T> INLINE T xlogy(T x, T y) { return select((x == 0) & (y == y), T(0), x * log_(y)); }

static inline double digamma(double x) {  // recurrence up to 10, then the asymptotic series
    if (x < 0) return digamma(1 - x) - 3.141592653589793 / tan_(3.141592653589793 * x);
    double below = 0;
    for (; x < 10; x += 1) below += 1 / x;
    double t = 1 / (x * x);
    double tail = t * (1. / 12 - t * (1. / 120 - t * (1. / 252 - t * (1. / 240 - t / 132))));
    return log_(x) - .5 / x - tail - below;
}

static inline double erfcx(double x) {  // exp(x^2) erfc(x), which would overflow as it is written
    double t = .5 / (x * x), series = 1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t * (1 - 9 * t))));
    return x > 25 ? series / (x * 1.772453850905516) : exp_(x * x) * erfc_(x);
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
static __attribute__((noinline)) void outer_product(const T* a, const T* b, T* c) {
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
static __attribute__((noinline)) void inner_product(const T* a, const T* b, T* c) {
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

// A matrix that is not positive definite gives NaN, which fails this chain's step alone.
template <class T, int N> static __attribute__((noinline)) void cholesky(T* a) {
    for (int j = 0; j < N; j++) {  // Builds the transpose, whose updates run along rows.
        T* row = a + j * N;
        for (int i = j; i < N; i++) row[i] = a[i * N + j];
        for (int k = 0; k < j; k++) {
            T factor = a[k * N + j];
            SIMD for (int i = j; i < N; i++) row[i] -= factor * a[k * N + i];
        }
        T scale = row[j] > 0 ? 1 / sqrt_(row[j]) : NOT_A_NUMBER;
        SIMD for (int i = j; i < N; i++) row[i] *= scale;
    }
    for (int i = 0; i < N; i++)
        for (int j = 0; j < i; j++) { a[i * N + j] = a[j * N + i]; a[j * N + i] = 0; }
}

// Overwrites B(N, M) with the solution of A X = B.
template <class T, int N, int M, i64 AI, i64 AJ, bool UPPER, bool UNIT, int FIRST = 0, int S = 8, int W = LANES<T>>
static __attribute__((noinline)) void solve_triangular(const T* a, T* b) {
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

// ---- The entry point. It runs the kernel for each chain, and adds up its results over blocks.

static void kernel(char* const* p, char* scratch, bool add);

// Arithmetic on subnormal numbers, which a saturated unit's gradient soon is, can be ten times
// slower on x86. While this is in scope, such results are 0.
struct FlushToZero {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8000); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// `call` is: chains, blocks, scratch, n, then (address, chain stride, block stride) for n tensors.
extern "C" __attribute__((visibility("default"))) void run(const i64* call) {
    FlushToZero flushing;
    const i64 n = call[3], *tensors = call + 4;
    char** p = (char**)__builtin_alloca(n * sizeof(char*));
    for (i64 chain = 0; chain < call[0]; chain++)
        for (i64 block = 0; block < call[1]; block++) {
            for (i64 i = 0; i < n; i++)
                p[i] = (char*)(tensors[3 * i] + chain * tensors[3 * i + 1] + block * tensors[3 * i + 2]);
            kernel(p, (char*)call[2], block > 0);
        }
}
