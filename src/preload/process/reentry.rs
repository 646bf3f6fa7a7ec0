//! Tells the program's calls from those that a runtime, or devsan, makes beneath a hook.

use std::cell::Cell;

thread_local! {
    // With no destructor, this works to the very end of a thread.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn is_inside() -> bool {
    INSIDE.get()
}

/// Runs `body` with hooks passing calls straight on.
#[inline]
pub fn inside<T>(body: impl FnOnce() -> T) -> T {
    with(true, body)
}

/// Runs the program's own code, such as a callback, from beneath a hook.
#[inline]
pub fn outside<T>(body: impl FnOnce() -> T) -> T {
    with(false, body)
}

#[inline]
fn with<T>(inside: bool, body: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            INSIDE.set(self.0);
        }
    }

    let _restore = Restore(INSIDE.replace(inside));
    body()
}
