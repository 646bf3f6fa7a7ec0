//! Scopes, and the assertion that is made of one.

use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::{fmt, thread};

use super::finding::Finding;
use super::link::{self, Checker};

/// A test, a fuzz input, or any other stretch of work that must leave nothing behind.
///
/// While it is open, this thread's buffers and findings are charged to it. Scopes nest, and those
/// of different threads do not mix. A thread that has opened none works for the main thread's.
///
/// ```
/// let scope = devsan::Scope::begin("upload");
/// // ... allocate, copy, launch and free ...
/// for finding in scope.end() {
///     println!("{} at {:?}", finding.kind(), finding.site());
/// }
/// ```
///
/// # Panics
/// A scope that is dropped without [`end`](Self::end) panics if it has findings. If the thread is
/// panicking already, its live buffers are handed to the process, and are leaks only at exit.
#[must_use = "the scope ends when this is dropped"]
pub struct Scope {
    checker: &'static Checker,
    id: u64,
    /// It is its thread's current scope.
    thread_bound: PhantomData<*const ()>,
}

impl Scope {
    /// Opens a scope. Reports name it, unless `name` is empty.
    ///
    /// # Panics
    /// If the checker cannot be loaded.
    #[inline]
    #[track_caller]
    pub fn begin(name: &str) -> Self {
        Self::begin_in(link::required(), name)
    }

    fn begin_in(checker: &'static Checker, name: &str) -> Self {
        let name = CString::new(name.replace('\0', "\\0")).unwrap_or_default();
        Self {
            checker,
            // SAFETY: the argument is a C string.
            id: unsafe { (checker.scope_begin)(name.as_ptr()) },
            thread_bound: PhantomData,
        }
    }

    /// Gives the buffers that this scope has live now to `heir`, or else to the process.
    /// For caches, and whatever else is meant to outlast the scope.
    pub fn hand_over(&self, heir: Option<&Self>) {
        (self.checker.scope_hand_over)(self.id, heir.map_or(0, |heir| heir.id));
    }

    /// Reads the redzones of the scope's buffers, and reports those that are still live as leaks.
    /// Returns its findings: each kind and stack once, even if an earlier scope had it too.
    ///
    /// They are also printed, and the process still exits with code 23 for them. A test that
    /// expects findings sets `exitcode=0`.
    #[must_use = "drop the scope instead, and it panics if there are findings"]
    pub fn end(self) -> Vec<Finding> {
        ManuallyDrop::new(self).close()
    }

    fn close(&self) -> Vec<Finding> {
        let count = (self.checker.scope_end)(self.id);
        if count == 0 {
            return Vec::new();
        }
        let json = (self.checker.scope_records_)();
        // SAFETY: a result that is not null is a C string, and lasts until the next call.
        let json = (!json.is_null()).then(|| unsafe { CStr::from_ptr(json) });
        // The text is lost only in a thread that is ending. The count must not be.
        let records = serde_json::from_slice(json.unwrap_or_default().to_bytes());
        let mut records: Vec<_> = records.unwrap_or_default();
        records.resize_with(count, Default::default);
        records.into_iter().map(Finding::new).collect()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if thread::panicking() {
            self.hand_over(None);
            self.close();
        } else {
            assert_none(&self.close());
        }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.id).finish()
    }
}

/// Runs `body` in a [`Scope`] that is named after the thread, which in a `#[test]` is the test.
///
/// ```
/// # fn multiply_on_gpu(a: f32, b: f32) -> f32 { a * b }
/// let product = devsan::assert_clean(|| multiply_on_gpu(6.0, 7.0));
/// assert_eq!(product, 42.0);
/// ```
///
/// # Panics
/// With the reports, if the scope has findings; and if the checker cannot be loaded.
#[inline]
#[track_caller]
pub fn assert_clean<T>(body: impl FnOnce() -> T) -> T {
    let scope = Scope::begin(thread::current().name().unwrap_or_default());
    let result = body();
    assert_none(&scope.end());
    result
}

#[track_caller]
fn assert_none(findings: &[Finding]) {
    if !findings.is_empty() {
        let reports: Vec<_> = findings.iter().map(Finding::to_string).collect();
        panic!("devsan found GPU memory bugs:\n{}", reports.join("\n"));
    }
}
