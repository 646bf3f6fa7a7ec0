//! A borrowed closure with its type erased.

use std::marker::PhantomData;

/// Like `&dyn Fn(&A) -> R`, but with no table of methods. Every process has to relocate such a
/// table when it loads the library, and there would be several for each hook.
pub struct Callback<'a, A, R> {
    closure: *const (),
    call: unsafe fn(*const (), &A) -> R,
    borrow: PhantomData<&'a ()>,
}

impl<A, R> Clone for Callback<'_, A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Callback<'_, A, R> {}

impl<'a, A, R> Callback<'a, A, R> {
    #[inline(always)]
    pub fn to<F: Fn(&A) -> R>(closure: &'a F) -> Self {
        Self {
            closure: std::ptr::from_ref(closure).cast(),
            // SAFETY: it is only given the pointer beside it, which is to an `F` that is borrowed.
            call: |closure, argument| unsafe { (*closure.cast::<F>())(argument) },
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub fn call(self, argument: &A) -> R {
        // SAFETY: `to` made the function for this pointer.
        unsafe { (self.call)(self.closure, argument) }
    }
}
