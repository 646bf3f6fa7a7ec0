//! Annotations that make the chunks of a sub-allocator buffers in their own right, with their own
//! bounds, double frees, uses after free and leaks.
//!
//! They do nothing unless the checker [is active](crate::is_active), and do not bring it in, so a
//! library can ship with them. No address is ever followed: those of a device are fine.
//!
//! ```
//! use devsan::{Kind, Scope, pool};
//! # devsan::set_options("exitcode=0").unwrap();
//!
//! let arena = [0_u8; 4096]; // Usually device memory.
//! let (first, second) = (&raw const arena[0], &raw const arena[256]);
//! pool::create(first, arena.len());
//!
//! let scope = Scope::begin("two chunks");
//! pool::alloc(first, 100);
//! pool::alloc(second, 200);
//! pool::free(first);
//! let findings = scope.end();
//!
//! assert_eq!(findings.len(), 1);
//! assert_eq!(findings[0].kind(), Kind::Leak);
//! assert_eq!(findings[0].leaked_bytes(), Some(200));
//! pool::destroy(first);
//! ```

use super::link::present;

/// A sub-allocator divides the `size` bytes at `base`.
pub fn create<T>(base: *const T, size: usize) {
    if let Some(checker) = present() {
        (checker.pool_create)(base.cast(), size);
    }
}

/// The `size` bytes at `chunk` are about to be handed out. Null is ignored.
pub fn alloc<T>(chunk: *const T, size: usize) {
    if let Some(checker) = present() {
        (checker.pool_alloc)(chunk.cast(), size);
    }
}

/// `chunk` has come back, and cannot be handed out again yet. Null is ignored.
pub fn free<T>(chunk: *const T) {
    if let Some(checker) = present() {
        (checker.pool_free)(chunk.cast());
    }
}

/// The pool at `base` ends. Chunks that are still out are leaks.
pub fn destroy<T>(base: *const T) {
    if let Some(checker) = present() {
        (checker.pool_destroy)(base.cast());
    }
}
