// nanobind reads a list in place, while converting an item may run Python code (__index__, say) that empties the list.
// These types are read from a copy instead.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace tilefill {

template <class T>
struct Snapshot : T {
  const T& plain() const { return *this; }
};

template <class Item>
using List = Snapshot<std::vector<Item>>;
template <class... Items>
using Fields = Snapshot<std::tuple<Items...>>;

}  // namespace tilefill

template <class T>
struct nanobind::detail::type_caster<tilefill::Snapshot<T>> {
  NB_TYPE_CASTER(tilefill::Snapshot<T>, make_caster<T>::Name)

  bool from_python(handle source, auto flags, cleanup_list* cleanup) noexcept {
    const object copy = PyList_CheckExact(source.ptr()) ? steal(PyList_AsTuple(source.ptr())) : borrow(source);
    if (!copy) {
      PyErr_Clear();
      return false;
    }
    make_caster<T> caster;
    if (!caster.from_python(copy, flags, cleanup)) return false;
    static_cast<T&>(value) = caster.operator cast_t<T&&>();
    return true;
  }
};
