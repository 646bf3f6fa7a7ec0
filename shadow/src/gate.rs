//! The life cycle of a device: open, then closed for good, with no call slipping in between.

#[cfg(test)]
use loom::{sync::atomic::AtomicUsize, thread::yield_now};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::{sync::atomic::AtomicUsize, thread::yield_now};

/// Lets any number of threads call a driver until one shuts it down. A restart makes a new gate,
/// so a thread that still holds the old one can never reach the new driver with old pointers.
#[derive(Debug, Default)]
pub struct Gate {
    /// [`CLOSED`], plus the number of threads inside.
    state: AtomicUsize,
}

const CLOSED: usize = 1 << (usize::BITS - 1);

/// While this lives, the driver does.
#[derive(Debug)]
pub struct Pass<'a>(&'a Gate);

impl Gate {
    /// Never blocks, so a thread may hold several passes, also of one gate.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let admit = |state| (state & CLOSED == 0).then_some(state + 1);
        self.state
            .fetch_update(Acquire, Relaxed, admit)
            .ok()
            .map(|_| Pass(self))
    }

    /// Turns new threads away and waits for those inside. Exactly one caller gets `true`, and has
    /// the driver to itself for its final work.
    pub fn close(&self) -> bool {
        let first = self.state.fetch_or(CLOSED, AcqRel) & CLOSED == 0;
        while self.state.load(Acquire) != CLOSED {
            yield_now();
        }
        first
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, Release);
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::{Arc, Mutex};
    use loom::thread;

    use super::Gate;

    /// Loom fails a model in which a write to the cell is not ordered with every other access.
    #[derive(Default)]
    struct Driver {
        gate: Gate,
        memory: UnsafeCell<()>,
        down: loom::sync::atomic::AtomicBool,
    }

    impl Driver {
        fn call(&self) {
            if let Some(_pass) = self.gate.enter() {
                self.memory
                    .with(|_| assert!(!self.down.load(super::Relaxed)));
            }
        }

        fn shut_down(&self) -> bool {
            let first = self.gate.close();
            if first {
                self.memory
                    .with_mut(|_| self.down.store(true, super::Relaxed));
            }
            first
        }
    }

    fn model(body: fn()) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(body);
    }

    #[test]
    fn no_call_overlaps_or_follows_a_shutdown_and_restart() {
        model(|| {
            let current = Arc::new(Mutex::new(Arc::new(Driver::default())));
            let callers = [(); 2].map(|()| {
                let current = current.clone();
                thread::spawn(move || {
                    let driver = current.lock().unwrap().clone();
                    driver.call();
                })
            });
            let old = current.lock().unwrap().clone();
            assert!(old.shut_down());
            *current.lock().unwrap() = Arc::new(Driver::default());
            for caller in callers {
                caller.join().unwrap();
            }
            assert!(old.gate.enter().is_none());
            assert!(current.lock().unwrap().gate.enter().is_some());
        });
    }

    #[test]
    fn of_two_shutdowns_one_wins() {
        model(|| {
            let driver = Arc::new(Driver::default());
            let other = driver.clone();
            let rival = thread::spawn(move || {
                other.call();
                other.shut_down()
            });
            assert_ne!(driver.shut_down(), rival.join().unwrap());
        });
    }
}
