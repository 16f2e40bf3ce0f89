// Matrix products of the sizes that small networks have. A tile of the result stays in registers,
// while a panel of the right matrix, packed into the first-level cache, streams past it.

typedef long long Index;

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };  // a tile is ROWS x VECTORS registers of LANES floats
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#elif defined(__aarch64__)
enum { LANES = 4, VECTORS = 4 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { ROWS = 6, WIDTH = LANES * VECTORS, DEPTH = 8192 / WIDTH };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

struct Matrices {
  float* data;
  Index batch, row, column;  // strides

  Matrices from(Index b, Index r, Index c) const {
    return {data + b * batch + r * row + c * column, batch, row, column};
  }
};

static inline Index least(Index a, Index b) { return a < b ? a : b; }

template <int R, int V>
static inline void tile(Matrices left, const float* panel, Matrices out, Index depth, bool adds) {
  Vector sums[R][V];
#pragma GCC unroll 32
  for (int i = 0; i < R * V; i++)
    sums[i / V][i % V] = adds ? ((Vector*)(out.data + i / V * out.row))[i % V] : Vector{};
  for (Index k = 0; k < depth; k++) {
    const Vector* right = (const Vector*)(panel + k * WIDTH);
#pragma GCC unroll 32
    for (int i = 0; i < R * V; i++)
      sums[i / V][i % V] += left.data[i / V * left.row + k * left.column] * right[i % V];
  }
#pragma GCC unroll 32
  for (int i = 0; i < R * V; i++) ((Vector*)(out.data + i / V * out.row))[i % V] = sums[i / V][i % V];
}

template <int V>
static void tiles(Matrices left, const float* panel, Matrices out, Index rows, Index depth, bool adds) {
  Index r = 0;
  for (; r + ROWS <= rows; r += ROWS) tile<ROWS, V>(left.from(0, r, 0), panel, out.from(0, r, 0), depth, adds);
  for (; r + 2 <= rows; r += 2) tile<2, V>(left.from(0, r, 0), panel, out.from(0, r, 0), depth, adds);
  if (r < rows) tile<1, V>(left.from(0, r, 0), panel, out.from(0, r, 0), depth, adds);
}

// Copies `depth` x `width` of the right matrix, and fills the last vector of each row with zeros.
static void pack(Matrices right, float* panel, Index depth, Index width) {
  for (Index c = 0; c < width; c += LANES)
    for (Index k = 0; k < depth; k++) {
      const float* from = right.from(0, k, c).data;
      float* to = panel + k * WIDTH + c;
      if (c + LANES > width) {
        *(Vector*)to = Vector{};
        for (Index i = 0; i < width - c; i++) to[i] = from[i * right.column];
      } else if (right.column == 1) {
        *(Vector*)to = *(const Vector*)from;
      } else {
#pragma GCC unroll 16
        for (Index i = 0; i < LANES; i++) to[i] = from[i * right.column];
      }
    }
}

// One panel of columns, for some of the rows.
static void strip(Matrices left, Matrices right, Matrices out, Index rows, Index depth, Index width) {
  alignas(64) float panel[DEPTH * WIDTH];
  for (Index k = 0; k < depth; k += DEPTH) {
    const Index part = least(DEPTH, depth - k);
    pack(right.from(0, k, 0), panel, part, width);
    Index c = 0;
    if (width > WIDTH - LANES) {
      tiles<VECTORS>(left.from(0, 0, k), panel, out, rows, part, k > 0);
      continue;
    }
    for (; c + LANES < width; c += 2 * LANES)
      tiles<2>(left.from(0, 0, k), panel + c, out.from(0, 0, c), rows, part, k > 0);
    if (c < width) tiles<1>(left.from(0, 0, k), panel + c, out.from(0, 0, c), rows, part, k > 0);
  }
}

// The rows of `out` are padded to whole vectors. Threads do not change the result.
extern "C" void product(float* a, float* b, float* c, const Index* form) {
  const Index batches = form[0], rows = form[1], depth = form[2], columns = form[3], threads = form[4];
  const Matrices left{a + form[5], form[6], form[7], form[8]};
  const Matrices right{b + form[9], form[10], form[11], form[12]};
  const Matrices out{c, rows * form[13], form[13], 1};
  const Index panels = (columns + WIDTH - 1) / WIDTH;
  const Index shares = batches * panels % threads ? threads : 1, share = (rows + shares - 1) / shares;
  const auto run = [&](Index task) {
    const Index batch = task / (shares * panels);
    const Index row = task / panels % shares * share, column = task % panels * WIDTH;
    strip(left.from(batch, row, 0), right.from(batch, 0, column), out.from(batch, row, column),
          least(share, rows - row), depth, least(WIDTH, columns - column));
  };
  if (threads == 1) {  // even one thread takes OpenMP a microsecond to start
    for (Index task = 0; task < batches * panels; task++) run(task);
    return;
  }
#pragma omp parallel for
  for (Index task = 0; task < batches * shares * panels; task++) run(task);
}
