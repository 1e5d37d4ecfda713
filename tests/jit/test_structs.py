"""The reader of parameter structs agrees with the C ABI, and refuses what it does not understand."""

import ctypes
import itertools
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupyattn.jit import structs

_files = (f"made_up_{i}.cu" for i in itertools.count())  # the reader caches by file name
C_TYPES = {
    "u8": ctypes.c_uint8,
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "const T*": ctypes.c_void_p,
}


def read(source):
    with mock.patch.object(structs, "flatten", lambda file: source):
        return structs.read_type(next(_files), "P")


def offsets(layout):
    return {name: offset for name, (offset, _) in layout.fields.items()}


def fields_of(types):
    return st.lists(st.tuples(st.sampled_from(types), st.none() | st.integers(1, 5)), min_size=1, max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(fields_of(list(C_TYPES)), fields_of([*C_TYPES, "Inner"]))
def test_layouts_are_those_of_c(inner, outer):
    types, source = dict(C_TYPES), ""
    for name, fields in (("Inner", inner), ("P", outer)):
        lines = [f"{kind} f{i}{f'[{n}]' if n else ''};" for i, (kind, n) in enumerate(fields)]
        source += f"struct {name} {{ {' '.join(lines)} }};\n"
        members = [(f"f{i}", types[kind] * (n or 1)) for i, (kind, n) in enumerate(fields)]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": members})
    layout, expected = read(source), types["P"]
    assert (layout.size, layout.alignment) == (ctypes.sizeof(expected), ctypes.alignment(expected))
    assert offsets(layout) == {name: getattr(expected, name).offset for name, _ in expected._fields_}


def test_comments_strings_and_methods_are_not_fields():
    layout = read("""
        // struct P { double old; };
        [[maybe_unused]] constexpr int OTHER_N = 7, N = 3;
        struct P {
          u8 a, /* int hidden; */ b[N];  // DEVICE };
          const float* c[2];
          int d,
              e;

          template <class Item = float>
          DEVICE Item at(int i) const {
            int local;
            asm("{ .reg .b32 x; // };");
            return {d};
          }
          static DEVICE int zero() { return 0; }
        };""")
    assert (layout.size, offsets(layout)) == (32, {"a": 0, "b": 1, "c": 8, "d": 24, "e": 28})


@pytest.mark.parametrize(
    "members",
    [
        "int a : 3;",
        "Vector<int, 4> a;",
        "int a = 1;",
        "int a{1};",
        "int *a, *b;",
        "int *a;",
        "int* a, b;",
        "int** a;",
        "int* const a;",
        "int& a;",
        "unsigned int a;",
        "long long a;",
        "volatile int a;",
        "bool a;",
        "Undefined a;",
        "int a[2][3];",
        "int a[];",
        "int a[0];",
        "int a[010];",
        "int a[2 * 3];",
        "int a[MACRO];",
        "int a[COMPUTED];",
        "int a[TWICE];",
        "int a[VARIABLE];",
        "alignas(16) int a;",
        "int a __attribute__((aligned(16)));",
        "struct Inner { int a; } b;",
        "struct { int a; };",
        "union { int a; float b; };",
        "enum { A, B };",
        "using A = int;",
        "static int a;",
        "static constexpr int A = 1;",
        "private: int a;",
        "void (*a)(int);",
        "\n#if X\nint a;\n#endif\n",
        "MORE_FIELDS",
        "DEVICE int f() const { return 0; } int a;",
        "DEVICE int f() const; int a;",
        "DEVICE virtual int f() { return 0; }",
        "int f() const { return 0; }",
    ],
)
def test_a_member_that_is_not_understood_is_refused(members):
    constants = (
        "constexpr int COMPUTED = 4 * 2, TWICE = 1; int VARIABLE = 3; struct Q { constexpr int TWICE = 2; };"
    )
    with pytest.raises(ValueError, match=r"made_up_\d+\.cu: cannot lay out `.+` in struct P\. \w"):
        read(f"{constants} struct P {{ int first; {members} }};")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("struct alignas(16) P { int a; };", "must define P as"),
        ("struct P { int a; } __attribute__((packed));", "must define P as"),
        ("struct P : Base { int a; };", "must define P as"),
        ("template <int N>\nstruct P { int a; };", "must define P as"),
        ("union P { int a; };", "must define P as"),
        ("class P { int a; };", "must define P as"),
        ("struct P { int a;", "must define P as"),
        ("#pragma pack(1)\nstruct P { u8 a; int b; };", "#pragma pack"),
        ("#if X\nstruct P { int a; };\n#else\nstruct P { i64 a; };\n#endif", "2 times"),
        ("struct P { };", "has no fields"),
        ("struct NotP { int a; }; using P = NotP;", "P is neither a struct"),
        ("struct Inner { int a : 3; }; struct P { Inner b; };", "`int a : 3` in struct Inner"),
    ],
)
def test_a_definition_that_is_not_understood_is_refused(source, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(source)


def test_a_kernel_must_take_one_struct():
    with pytest.raises(ValueError, match="has no kernel missing"):
        structs.parameter_name("common/upload.cu", "missing")


def test_a_tensor_map_is_aligned_as_the_driver_needs():
    layout = read("struct P { int a; TensorMap map; };")
    assert (layout.size, offsets(layout)) == (192, {"a": 0, "map": 64})
