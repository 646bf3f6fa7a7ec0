use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::hint::black_box;

use super::*;

const DEPTH: usize = 200;

fn addresses(id: StackId) -> Vec<usize> {
    get(id)
        .unwrap()
        .frames
        .iter()
        .map(|call| call.address)
        .collect()
}

/// Captures, and checks every caller against the `backtrace` crate.
#[inline(never)]
fn checked_capture() -> StackId {
    let mut callers = Vec::new();
    backtrace::trace(|frame| {
        let here = std::ptr::eq(frame.symbol_address().cast(), checked_capture as *const ());
        match frame.ip() as usize {
            _ if here => callers.clear(),
            0 => {}
            pc => callers.push(pc - 1),
        }
        true
    });
    let id = capture(DEPTH, || false);
    assert!(callers.len() > 2 && addresses(id).ends_with(&callers));
    id
}

/// Makes one call for each bit of `path`, from one of two places, in frames of one size.
#[inline(never)]
fn descend(path: u32, levels: u32) -> StackId {
    match (levels, path & 1) {
        (0, _) => black_box(checked_capture()),
        (_, 0) => black_box(descend(path >> 1, levels - 1)),
        _ => StackId(black_box(descend(path >> 1, levels - 1).0 + 1) - 1),
    }
}

#[test]
fn stacks_that_differ_in_any_frame_are_told_apart_cold_and_warm() {
    // Each path twice in a row, and in all more of them than a thread remembers.
    let round = || {
        (0..2 << 12)
            .map(|path| descend(path / 2, 12).0)
            .collect::<Vec<_>>()
    };
    let mut rounds: Vec<_> = (0..black_box(2)).map(|_| round()).collect();
    assert_eq!(rounds[0], rounds[1]);
    rounds[0].sort_unstable();
    rounds[0].dedup();
    assert_eq!(rounds[0].len(), 1 << 12);
}

#[test]
fn threads_agree_on_an_id() {
    let threads: Vec<_> = (0..8)
        .map(|_| std::thread::spawn(|| descend(5, 3)))
        .collect();
    let ids: Vec<_> = threads
        .into_iter()
        .map(|thread| thread.join().unwrap())
        .collect();
    assert_eq!(ids, [ids[0]; 8]);
}

#[test]
fn depth_is_honoured() {
    for depth in [3, 1, 0, 3] {
        assert_eq!(addresses(capture(depth, || false)).len(), depth);
    }
}

#[test]
fn a_frame_that_rests_on_rbp_is_followed() {
    #[repr(align(256))]
    struct Aligned(#[expect(dead_code)] u8);
    #[inline(never)]
    fn realigned() -> StackId {
        black_box(&Aligned(0));
        black_box(checked_capture())
    }
    let ids: Vec<_> = (0..black_box(2)).map(|_| realigned()).collect();
    assert_eq!(ids[0], ids[1]);
}

#[test]
fn a_signal_frame_is_crossed() {
    thread_local!(static SEEN: Cell<StackId> = const { Cell::new(StackId::NONE) });
    extern "C" fn handler(_: c_int) {
        SEEN.set(checked_capture());
    }
    // SAFETY: the signal is delivered to this thread, inside `raise`.
    unsafe {
        libc::signal(libc::SIGURG, handler as *const () as usize);
        libc::raise(libc::SIGURG);
    }
    assert_ne!(SEEN.get(), StackId::NONE);
}

#[test]
fn a_thread_local_destructor_can_capture() {
    struct Late(std::sync::mpsc::Sender<StackId>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.0.send(checked_capture()).unwrap();
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(|| LATE.set(Some(Late(sender))));
    assert_ne!(receiver.recv().unwrap(), StackId::NONE);
}

#[test]
fn a_capture_can_interrupt_another() {
    Thread::with(|_| checked_capture());
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_coroutine_with_a_wild_return_address_ends_the_stack() {
    extern "C" fn body() -> u32 {
        black_box(capture(DEPTH, || false)).0
    }
    // Switches stacks as hand-written coroutines do, with unwind tables that do not say so.
    for filling in [0, 0xdead_beef_usize, usize::MAX] {
        let mut stack = vec![filling; 1 << 15];
        let middle = stack[1 << 14..]
            .as_mut_ptr()
            .map_addr(|address| address & !15);
        let id: u32;
        // SAFETY: `body` runs on memory of ours, and the stack pointer is put back.
        unsafe {
            std::arch::asm!(
                "mov r12, rsp", "mov rsp, {middle}", "call {body}", "mov rsp, r12",
                middle = in(reg) middle, body = sym body, out("r12") _, lateout("eax") id,
                clobber_abi("C"),
            );
        }
        assert!((3..6).contains(&addresses(StackId(id)).len()));
    }
}

#[test]
fn an_unreadable_stack_is_not_read() {
    let mut walk = walk::Walk::default();
    let start = Registers {
        sp: 0x1000,
        bp: 0x2000,
        ..Registers::here()
    };
    let outcome = walk.by_rules(
        &start,
        &mut walk::Reader { readable: 0..0 },
        Limit {
            depth: DEPTH,
            at_interpreter: false,
        },
    );
    assert!(matches!(outcome, Err(Stop::Cut)) && walk.frames.len() == 1);
}

#[test]
fn a_full_table_keeps_what_it_has() {
    let table = Table::<u32, 4>::new();
    let intern = |value| {
        table
            .intern(7, |&known| known == value, || value)
            .map(|entry| entry.number)
    };
    assert_eq!(
        [5, 6, 5, 7, 8, 9, 6].map(intern),
        [Some(1), Some(2), Some(1), Some(3), Some(4), None, Some(2)]
    );
    assert_eq!(
        [0, 4, 5].map(|number| table.get(number)),
        [None, Some(&8), None]
    );
}
