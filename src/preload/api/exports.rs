//! The functions of `devsan.h`, which says what each does.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::num::NonZeroU32;
use std::thread::LocalKey;

use devsan_common::report::record::Finding;
use devsan_common::report::text::Style;
use devsan_shadow::{ScopeId, Span};

use super::settings;
use crate::checker::Call;
use crate::interpose::rebind;
use crate::process::{self, checker, contained, injection, scope};
use crate::report::sink;
use crate::sys::Text;

/// Text that a caller may be reading.
type Lent = RefCell<Option<CString>>;

thread_local! {
    /// The findings of the scope that this thread ended last.
    static ENDED: RefCell<Vec<Finding>> = const { RefCell::new(Vec::new()) };
    static REPORT: Lent = const { RefCell::new(None) };
    static REFUSAL: Lent = const { RefCell::new(None) };
    static RECORDS: Lent = const { RefCell::new(None) };
}

/// Exports each function. One that fails by a bug of devsan's returns its type's default.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = |$call:pat_param| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            let $call = &process::call(&stringify!($name));
            contained(|| $body).unwrap_or_default()
        }
    )*};
}

exports! {
    fn devsan_is_active() -> c_int = |_| 1;

    fn devsan_set_options(options: Text) -> *const c_char = |_| {
        let set = settings::set(&options.to_string_lossy());
        set.err().map(|why| lend(&REFUSAL, &why)).unwrap_or_default()
    };

    fn devsan_scope_begin(name: Text) -> u64 = |_| {
        rebind::refresh();
        scope::begin(&name.to_string_lossy()).0.get().into()
    };

    fn devsan_scope_end(scope: u64) -> usize = |call| {
        let findings = match scope_id(scope).filter(|&scope| scope::end(call, scope)) {
            Some(scope) => {
                injection::fail_nth(Some(scope), 0);
                sink::scope_end(scope)
            }
            None => not_open(call),
        };
        let count = findings.len();
        // A thread that is ending has no storage left, and gets the count alone.
        let _ = ENDED.try_with(|ended| ended.replace(findings));
        count
    };

    fn devsan_scope_hand_over(scope: u64, heir: u64) = |call| match scope_id(scope) {
        Some(scope) => checker().hand_over(scope, scope_id(heir)),
        None => not_open(call),
    };

    fn devsan_scope_report() -> *const c_char = |_| {
        let style = Style::uncolored(crate::options::get());
        let report = |finding| style.finding(std::process::id(), finding, &[]);
        lend(&REPORT, &ended().iter().map(report).collect::<String>())
    };

    // For the Rust API, which may be of another version: the same as a JSON array, in the form
    // that report files have.
    fn devsan_scope_records_() -> *const c_char = |_| {
        lend(&RECORDS, &serde_json::to_string(&ended()).unwrap_or_default())
    };

    fn devsan_ignore(buffer: *const c_void) = |call| checker().ignore(call, buffer as u64);

    fn devsan_check() -> usize = |call| checker().verify_all(call);

    fn devsan_fail_alloc(nth: u64) = |_| injection::fail_nth(scope::current(), nth);

    fn devsan_pool_create(base: *const c_void, size: usize) = |_| {
        checker().create_pool(Span::new(base as u64, size as u64));
    };

    fn devsan_pool_alloc(chunk: *const c_void, size: usize) = |call| {
        checker().allocate_chunk(call, Span::new(chunk as u64, size as u64));
    };

    fn devsan_pool_free(chunk: *const c_void) = |call| checker().free_chunk(call, chunk as u64);

    fn devsan_pool_destroy(base: *const c_void) = |call| checker().destroy_pool(call, base as u64);
}

fn scope_id(scope: u64) -> Option<ScopeId> {
    NonZeroU32::new(scope.try_into().ok()?).map(ScopeId)
}

fn not_open<T: Default>(call: &Call) -> T {
    sink::warn(format_args!(
        "{} was given a scope that is not open",
        call.name
    ));
    T::default()
}

fn ended() -> Vec<Finding> {
    ENDED
        .try_with(|ended| ended.borrow().clone())
        .unwrap_or_default()
}

/// A C string that lasts until this thread lends another text from `slot`.
fn lend(slot: &'static LocalKey<Lent>, text: &str) -> *const c_char {
    let text = CString::new(text.replace('\0', "")).unwrap_or_default();
    let lent = slot.try_with(|slot| {
        let mut slot = slot.borrow_mut();
        slot.take_if(|old| *old != text);
        slot.get_or_insert(text).as_ptr()
    });
    lent.unwrap_or(c"(devsan has no room for text in a thread that is ending)".as_ptr())
}
