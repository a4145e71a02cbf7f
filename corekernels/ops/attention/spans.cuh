// Where a sequence lies, which of its keys a query sees, and the order in which tiles are taken.
#include "numbers.cuh"

// A row of the batch or a document of a packed row, and a tile of its queries or keys.
struct alignas(16) Span {
  int batch, first_token, first_key, tokens;
  int keys, length;  // the keys that it has room for, and those that exist
  int tile, bad;

  template <class A>
  static DEVICE Span of_row(const A& a, int batch, int tile = 0) {
    Span span{batch, 0, 0, int(a.tokens), int(a.keys), int(a.keys), tile, false};
    if constexpr (PRESENT(a.lengths)) {
      const i64 given = *a.lengths.at(batch);
      span.bad = u64(given) > u64(a.keys);
      span.length = span.bad ? 0 : int(given);
      if (span.bad && given != -1) report(a.flag, given);
    }
    return span;
  }

  // The tiles in a row of the batch. Those of a packed row are listed in `table` (spans.cu).
  template <bool BY_KEYS = false, class A>
  static DEVICE u32 tiles(const A& a) {
    if constexpr (PRESENT(a.table)) return *a.table.at(BY_KEYS);
    else return a.tiles[BY_KEYS];
  }

  // One of those tiles. The first has the most work.
  template <bool BY_KEYS = false, class A>
  static DEVICE Span ranked(const A& a, int batch, u32 rank) {
    if constexpr (PRESENT(a.table)) {
      Span span = *reinterpret_cast<const Span*>(a.table.at(BY_KEYS, 1 + rank));
      span.batch = 0;
      return span;
    } else {
      return of_row(a, batch, BY_KEYS ? rank : tiles(a) - 1 - rank);
    }
  }
};

// The others that some of a run of rows see, and those that all of them see.
struct Range {
  int begin, end, common_begin, common_end;
  DEVICE bool cuts(int other, int count) const {
    return other < common_begin || other + count > common_end;
  }
};

// Row i sees the others from i + low to i + high. Rows are queries and the others keys, or with
// BY_KEYS the reverse.
struct Band {
  int low, high, others;

  template <bool BY_KEYS = false, class A>
  static DEVICE Band of(const A& a, const Span& span) {
    const int origin = span.length - span.tokens;  // the first query's position
    const int low = origin - int(a.behind), high = origin + int(a.ahead);
    return BY_KEYS ? Band{-high, -low, span.tokens} : Band{low, high, span.length};
  }

  DEVICE int first(int row) const { return larger(row + low, 0); }
  DEVICE int end(int row) const { return smaller(row + high + 1, others); }
  DEVICE Range range(int row, int last) const {
    return {first(row), larger(end(last), 0), first(last), end(row)};
  }
};

// Heads go in sections whose keys fit in L2, and a section's tiles by their rank.
struct Turn {
  u32 section, rank, head;

  static DEVICE Turn of(u32 index, u32 tiles, u32 section_heads, u32 all_heads) {
    const u32 size = section_heads * tiles, section = index / size;
    const u32 within = index - section * size, first = section * section_heads;
    const u32 count = smaller(section_heads, all_heads - first);
    return {section, within / count, first + within % count};
  }
};
