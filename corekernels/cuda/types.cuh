// The types of a kernel's arguments. No CUDA header is included anywhere, so NVRTC alone is
// enough and a kernel compiles in a fraction of a second.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { u16 bits; };
struct half { u16 bits; };
struct e4m3 {};  // names the type of a product; arrays of codes are of u8

#define DEVICE __device__ __forceinline__
// The loop of one turn keeps the pragma from being the first token under `if constexpr`. There, when
// the condition is false, NVRTC 13.0 silently drops the next loop too if that is also unrolled.
// With an empty branch in its place, NVRTC 12.1 misplaces the pragma.
#define UNROLL for (bool ck_once = true; ck_once; ck_once = false) _Pragma("unroll")

// An entry point. `a` holds the arguments of its Python launch, and A their constants.
#define KERNEL(name) template <class A> DEVICE void name(const A& a)

template <class T, class U> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;

template <bool FIRST, class T, class U> struct Choice { using type = T; };
template <class T, class U> struct Choice<false, T, U> { using type = U; };
template <bool FIRST, class T, class U> using Either = typename Choice<FIRST, T, U>::type;

template <class T> struct Unqualified { using type = T; };
template <class T> struct Unqualified<const T> { using type = T; };

// How the last axis lies in memory. `aligned`: dense, and every row starts on 16 bytes.
enum class Access { absent, strided, dense, aligned };

template <class T, int N, Access ACCESS>
struct Array {
  using Item = typename Unqualified<T>::type;
  static constexpr int rank = N;
  static constexpr Access access = ACCESS;

  T* data;
  i64 shape[N];
  i64 stride[N];

  // The address of [i, j, ...]. Missing indices are 0.
  template <class... Index>
  DEVICE T* at(Index... index) const {
    i64 offset = 0;
    int axis = 0;
    ((offset += i64(index) * step(axis++)), ...);
    return data + offset;
  }

  DEVICE i64 step(int axis) const {
    return axis == N - 1 && ACCESS >= Access::dense ? 1 : stride[axis];
  }

  // The address of the index-th position of the first AXES axes, counted row-major.
  template <int AXES>
  DEVICE T* unravel(i64 index) const {
    i64 offset = 0;
    UNROLL for (int axis = AXES - 1; axis > 0; --axis) {
      const i64 outer = i64(u64(index) / u64(shape[axis]));
      offset += (index - outer * shape[axis]) * stride[axis];
      index = outer;
    }
    return data + (AXES > 0 ? offset + index * stride[0] : 0);
  }

  DEVICE T* row(i64 index) const { return unravel<N - 1>(index); }
  DEVICE T* element(i64 index) const { return unravel<N>(index); }
};

// The index-th of a stack of matrices.
template <class T, int N, Access ACCESS>
DEVICE T* matrix_of(const Array<T, N, ACCESS>& array, i64 index) {
  return array.template unravel<N - 2>(index);
}

// About as many small blocks as a large card starts at once.
constexpr u32 FIRST_BLOCKS = 1024;

// An argument that was None.
using Absent = Array<float, 1, Access::absent>;

// `array`, or in its place an absent one.
template <bool WANTED, class Source>
DEVICE auto only_if(const Source& array) {
  if constexpr (WANTED) return array;
  else return Absent{};
}

#define PRESENT(array) (decltype(array)::access != Access::absent)
#define ITEM(array) typename decltype(array)::Item

// WORDS 32-bit words, moved by one instruction.
template <int WORDS>
struct alignas(4 * WORDS) Words { u32 word[WORDS]; };
