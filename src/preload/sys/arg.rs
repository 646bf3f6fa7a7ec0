//! The pointers that a hook follows.
//!
//! Safe code can make one only of a reference. Any other came in as an argument of a hook, whose
//! caller promises what the runtime's header asks: it is null, or valid until the call returns. So
//! a function that takes one needs no `unsafe` to follow it, and cannot keep it.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::marker::PhantomData;

/// An input. It need not be aligned.
#[repr(transparent)]
pub struct In<'call, T>(*const T, PhantomData<&'call T>);

/// A place for a result. It need not be aligned.
#[repr(transparent)]
pub struct Out<'call, T>(*mut T, PhantomData<&'call Cell<T>>);

/// A C string.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Text<'call>(*const c_char, PhantomData<&'call CStr>);

macro_rules! pointer {
    ($name:ident from $reference:ty, $slice:ty, $as_ptr:ident) => {
        impl<T> Clone for $name<'_, T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<'_, T> {}

        impl<'call, T> $name<'call, T> {
            pub const NULL: Self = Self(std::ptr::null_mut(), PhantomData);

            #[inline]
            pub const fn to(place: $reference) -> Self {
                Self(place, PhantomData)
            }

            /// For a call that takes an array.
            pub fn to_all(places: $slice) -> Self {
                match places {
                    [] => Self::NULL,
                    _ => Self(places.$as_ptr(), PhantomData),
                }
            }

            #[inline]
            pub fn is_null(self) -> bool {
                self.0.is_null()
            }

            #[inline]
            pub fn get(self) -> Option<T>
            where
                T: Copy,
            {
                // SAFETY: the type's invariant.
                (!self.is_null()).then(|| unsafe { self.0.read_unaligned() })
            }

            /// The same place, as another type.
            ///
            /// # Safety
            /// It must hold a `U`.
            #[inline]
            pub unsafe fn cast<U>(self) -> $name<'call, U> {
                $name(self.0.cast(), PhantomData)
            }
        }
    };
}
pointer!(In from &'call T, &'call [T], as_ptr);
pointer!(Out from &'call mut T, &'call mut [T], as_mut_ptr);

impl<'call, T> In<'call, T> {
    /// For a pointer that a runtime keeps in a structure or in an integer.
    ///
    /// # Safety
    /// It must be null, or valid for `'call`.
    pub unsafe fn from_raw(pointer: *const T) -> Self {
        Self(pointer, PhantomData)
    }

    /// # Safety
    /// Unless it is null, there must be a `T` so many bytes further on.
    pub unsafe fn byte_add(self, bytes: usize) -> Self {
        if self.is_null() {
            self
        } else {
            Self(self.0.wrapping_byte_add(bytes), PhantomData)
        }
    }

    /// The array that starts here. If it is null, that is empty.
    ///
    /// # Safety
    /// It must be aligned, and have `count` elements.
    #[inline]
    pub unsafe fn array(self, count: impl TryInto<usize>) -> &'call [T] {
        match count.try_into() {
            // SAFETY: the caller's promise.
            Ok(count) if !self.is_null() => unsafe { std::slice::from_raw_parts(self.0, count) },
            _ => &[],
        }
    }
}

impl<'call, T> Out<'call, T> {
    /// The result of a call that has succeeded.
    #[inline]
    pub fn value(self) -> T
    where
        T: Copy + Default,
    {
        self.get().unwrap_or_default()
    }

    #[inline]
    pub fn set(self, value: T) {
        if !self.is_null() {
            // SAFETY: the type's invariant.
            unsafe { self.0.write_unaligned(value) }
        }
    }

    /// A later place of the array that starts here.
    ///
    /// # Safety
    /// Unless it is null, it must have more than `index` elements.
    pub unsafe fn at(self, index: usize) -> Self {
        if self.is_null() {
            self
        } else {
            Self(self.0.wrapping_add(index), PhantomData)
        }
    }
}

impl<'call> Text<'call> {
    /// For a string that a runtime has returned.
    ///
    /// # Safety
    /// It must be null, or a C string that lasts for `'call`.
    pub unsafe fn from_raw(text: *const c_char) -> Self {
        Self(text, PhantomData)
    }

    pub const fn of(text: &'call CStr) -> Self {
        Self(text.as_ptr(), PhantomData)
    }

    pub fn get(self) -> Option<&'call CStr> {
        // SAFETY: the type's invariant.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    /// Null is empty.
    pub fn to_string_lossy(self) -> std::borrow::Cow<'call, str> {
        self.get().unwrap_or_default().to_string_lossy()
    }
}
